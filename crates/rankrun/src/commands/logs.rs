//! `rankrun logs`: a run's output, merged in the order of its writing.

use crate::runs::{self, Queue, Remote, RoleChoice};
use crate::views::log_printer::{Printer, Style};
use anyhow::{Context, Result, anyhow, bail};
use rankrun_model::{Attempt, Channel, Environment, StreamId};
use rankrun_rundir::analysis::{History, Run};
use rankrun_rundir::{Breaks, Line, Merged, RunDir};
use rankrun_text as text;
use regex::bytes::{Regex, RegexBuilder};
use std::cell::RefCell;
use std::collections::{HashMap, HashSet, VecDeque};
use std::io::{self, BufWriter, IsTerminal, LineWriter, Write};
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::{Duration, Instant};

/// A terminal gets only the end of a log that is longer than this, unless it asks for all.
const TERMINAL_BYTES: u64 = 4 << 20;
const TERMINAL_LINES: usize = 200;
const POLL: Duration = Duration::from_millis(100);

#[derive(Default, clap::Args)]
pub struct Options {
    /// A run directory, id, job id or name [default: the latest run]
    run: Option<PathBuf>,
    #[command(flatten)]
    role: RoleChoice,
    /// Only these ranks, such as 0,8-15; one rank's output has no prefix
    #[arg(short, long, value_delimiter = ',', value_name = "RANKS", value_parser = ranks)]
    rank: Vec<RangeInclusive<u32>>,
    /// Only the ranks on these hosts, such as gpu[01-04]
    #[arg(long, value_name = "LIST")]
    host: Option<String>,
    /// This attempt, counted from 0, or all [default: the last]
    #[arg(short, long, value_name = "N", value_parser = attempts)]
    attempt: Option<Attempts>,
    /// Only lines that match this regular expression
    #[arg(short, long, value_name = "PATTERN")]
    grep: Option<String>,
    /// Match --grep in upper or lower case
    #[arg(short, long, requires = "grep")]
    ignore_case: bool,
    /// Only what ranks wrote to stdout
    #[arg(long, conflicts_with = "stderr")]
    stdout: bool,
    /// Only what ranks wrote to stderr
    #[arg(long)]
    stderr: bool,
    /// Only the last N lines [default: all, but 200 of a long log on a terminal]
    #[arg(short = 'n', long, value_name = "N")]
    tail: Option<usize>,
    /// All lines, also on a terminal
    #[arg(long, conflicts_with = "tail")]
    all: bool,
    /// Go on, through restarts, until the run ends
    #[arg(short, long)]
    follow: bool,
    /// Show once a line that several ranks print
    #[arg(long)]
    fold: bool,
    /// Put the time before each line
    #[arg(short, long)]
    timestamps: bool,
    /// Print each line as a JSON object
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Attempts {
    One(Attempt),
    All,
}

fn attempts(text: &str) -> Result<Attempts, String> {
    match text.parse() {
        Ok(number) => Ok(Attempts::One(Attempt(number))),
        Err(_) if text == "all" => Ok(Attempts::All),
        Err(_) => Err("give a number from 0, or all".into()),
    }
}

fn ranks(text: &str) -> Result<RangeInclusive<u32>, String> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    let range = first
        .trim()
        .parse()
        .and_then(|first| Ok(first..=last.trim().parse()?));
    range
        .ok()
        .filter(|range| !range.is_empty())
        .ok_or("give ranks as in 0,8-15".into())
}

struct Reader<'a> {
    options: &'a Options,
    /// It holds the logs: the run's own, or that of a role.
    dir: RunDir,
    /// The role's name, where lines must say it.
    role: Option<String>,
    run: RefCell<Run>,
    queue: RefCell<Queue>,
    /// What was last said about its wait in the queue.
    told: RefCell<Option<Option<String>>>,
    is_mirror: bool,
    hosts: Option<Vec<String>>,
    pattern: Option<Regex>,
}

impl Reader<'_> {
    fn matches(&self, line: &Line) -> bool {
        let text = line.bytes.strip_suffix(b"\n").unwrap_or(line.bytes);
        let text = text.strip_suffix(b"\r").unwrap_or(text);
        self.pattern
            .as_ref()
            .is_none_or(|pattern| pattern.is_match(text))
    }

    /// Whether more output is to be waited for.
    fn is_live(&self) -> bool {
        let (mut run, mut queue) = (self.run.borrow_mut(), self.queue.borrow_mut());
        if self.options.follow && self.is_mirror {
            queue.update(std::slice::from_mut(&mut run));
        }
        // A role of a mirrored job may go on with another coordinator.
        let has_role_ended =
            || run.dir != self.dir && !self.is_mirror && matches!(self.dir.summary(), Ok(Some(_)));
        if !self.options.follow || run.is_live() && run.waiting.is_none() {
            return self.options.follow && !has_role_ended();
        }
        queue.update(std::slice::from_mut(&mut run));
        if let Some(waiting) = &run.waiting
            && self.told.replace(Some(waiting.reason.clone())) != Some(waiting.reason.clone())
        {
            rankrun_sys::report(format_args!(
                "the run is pending{}",
                crate::views::figures::waiting(waiting)
            ));
        }
        run.waiting.is_some() || queue.is_undecided(&run.dir) || run.is_live()
    }

    /// Each rank's host, and the streams that the filters leave.
    fn open(&self, history: &History, attempt: Attempt) -> Result<(Vec<String>, Merged<'_>)> {
        let mut hosts = history.hosts_by_rank(attempt);
        // An attempt's logs can reach the disk a moment before its event.
        while hosts.is_empty() && self.is_live() {
            std::thread::sleep(POLL);
            hosts = History::read(&self.dir)?.hosts_by_rank(attempt);
        }

        let on_hosts: Option<HashSet<u32>> = self.hosts.as_ref().map(|names| {
            let chosen = (0..)
                .zip(&hosts)
                .filter(|(_, host)| names.iter().any(|name| is_named(host, name)));
            chosen.map(|(rank, _)| rank).collect()
        });
        let options = self.options;
        let wanted = move |stream: StreamId| {
            let is_left_out = if stream.channel == Channel::Stdout {
                options.stderr
            } else {
                options.stdout
            };
            let rank = stream.rank.0;
            !is_left_out
                && (options.rank.is_empty()
                    || options.rank.iter().any(|ranks| ranks.contains(&rank)))
                && on_hosts.as_ref().is_none_or(|ranks| ranks.contains(&rank))
        };
        Ok((
            hosts,
            Merged::new(self.dir.logs(), attempt, Breaks::Newline, wanted),
        ))
    }

    /// Goes back over at most `count` lines as they will be shown, and gives how many are left.
    fn rewind(&self, merged: &mut Merged, mut count: usize) -> usize {
        // A line shows as often as the rank that printed it most often did.
        let mut copies = HashMap::<String, (usize, HashMap<u32, usize>)>::new();
        merged.rewind(|line| {
            let mut is_new = self.matches(&line);
            if is_new && self.options.fold {
                let text = rankrun_output::fold::comparable(line.stream.rank, line.bytes);
                let (most, by_rank) = copies.entry(text).or_default();
                let own = by_rank.entry(line.stream.rank.0).or_default();
                *own += 1;
                is_new = *own > std::mem::replace(most, (*most).max(*own));
            }
            let fits = !is_new || count > 0;
            count -= usize::from(is_new && fits);
            fits
        });
        count
    }

    fn chosen_attempts(&self) -> Result<Vec<Attempt>> {
        let place = self.dir.path().display();
        loop {
            let (is_live, mut found) = (self.is_live(), self.dir.logs().attempts());
            let chosen = match self.options.attempt {
                Some(Attempts::All) => found.clone(),
                Some(Attempts::One(attempt)) => {
                    Vec::from_iter(found.contains(&attempt).then_some(attempt))
                }
                None => Vec::from_iter(found.pop()),
            };
            match self.options.attempt {
                _ if !chosen.is_empty() => return Ok(chosen),
                _ if is_live => std::thread::sleep(POLL),
                Some(Attempts::One(attempt)) if !found.is_empty() => {
                    bail!(
                        "{place} has no attempt {attempt}, only {}",
                        text::ranges(found.iter().map(|attempt| attempt.0))
                    )
                }
                _ => {
                    let hint = if self.options.follow {
                        ""
                    } else {
                        ", and --follow waits for a pending run"
                    };
                    bail!("no rank has started in {place}; `rankrun status` says why{hint}")
                }
            }
        }
    }

    fn require_ranks(&self, hosts: &[String], attempt: Attempt) -> Result<()> {
        let place = format!("attempt {attempt} in {}", self.dir.path().display());
        if let Some(ranks) = self
            .options
            .rank
            .iter()
            .find(|ranks| !hosts.is_empty() && *ranks.start() as usize >= hosts.len())
        {
            bail!(
                "{place} has no rank {}, only {}",
                ranks.start(),
                text::ranges(0..hosts.len() as u32)
            );
        }
        let mut known = hosts.to_vec();
        known.dedup();
        let is_known = |name: &String| known.iter().any(|host| is_named(host, name));
        if self
            .hosts
            .as_ref()
            .is_some_and(|names| !names.iter().any(is_known))
        {
            bail!("{place} ran on other hosts: {}", text::listed(&known));
        }
        Ok(())
    }

    /// Gives the attempt that comes next, if it is to be followed.
    fn print(
        &self,
        attempt: Attempt,
        merged: &mut Merged,
        printer: &mut Printer<impl Write>,
    ) -> Result<Option<Attempt>> {
        loop {
            let began = Instant::now();
            // Asked before reading, so that nothing can be written between the read and the end.
            let is_live = self.is_live();
            let later = self.options.follow.then(|| self.dir.logs().attempts());
            let next = later.into_iter().flatten().find(|later| *later > attempt);
            let goes_on = is_live && next.is_none();
            if self.options.follow {
                merged.refresh();
            }
            // An unfinished line waits for its end, unless it is a bar or nothing could cut it.
            let streams_freely = printer.is_raw() && self.pattern.is_none();
            let waits = |line: &[u8]| {
                goes_on && !streams_freely && !line.ends_with(b"\n") && !line.contains(&b'\r')
            };
            let looking = began.elapsed();
            merged.read(waits, |line| {
                if self.matches(&line) {
                    printer.print(&line)
                } else {
                    printer.note_gap(&line)
                }
            })?;
            printer.pause(!goes_on)?;
            if !goes_on {
                return Ok(next.filter(|_| {
                    self.options.follow && !matches!(self.options.attempt, Some(Attempts::One(_)))
                }));
            }
            std::thread::sleep(POLL.max(looking * 10));
        }
    }
}

fn is_named(host: &str, name: &str) -> bool {
    host == name || host.split('.').next() == Some(name)
}

/// Shows all of a run's output until it has ended.
pub fn follow(dir: &RunDir, env: &Environment) -> Result<u8> {
    run(
        &Options {
            run: Some(dir.path().into()),
            follow: true,
            all: true,
            attempt: Some(Attempts::All),
            ..Options::default()
        },
        env,
    )
}

/// The lines of several roles come role by role, or with `--follow` as they are written.
pub fn run(options: &Options, env: &Environment) -> Result<u8> {
    let job = runs::select_run(env, options.run.as_deref())?;
    Queue::for_whole_records(env).update_mirrors(std::slice::from_ref(&job));
    let records = options.role.records(&job)?;
    if let [(role, dir)] = &records[..] {
        return print_logs(
            options,
            env,
            (&job, dir, role.clone()),
            BufWriter::with_capacity(1 << 16, io::stdout().lock()),
        );
    }
    let print = |(role, dir): &(Option<String>, RunDir)| {
        print_logs(
            options,
            env,
            (&job, dir, role.clone()),
            LineWriter::with_capacity(1 << 16, io::stdout()),
        )
    };
    let outcomes: Vec<_> = if options.follow {
        std::thread::scope(|scope| {
            let threads =
                Vec::from_iter(records.iter().map(|record| scope.spawn(|| print(record))));
            threads
                .into_iter()
                .filter_map(|thread| thread.join().ok())
                .collect()
        })
    } else {
        records.iter().map(print).collect()
    };
    // A filter need not fit every role.
    let is_misfit = |outcome: &Result<u8>| {
        outcome
            .as_ref()
            .is_err_and(|error| !error.is::<io::Error>())
    };
    outcomes
        .into_iter()
        .min_by_key(|outcome| (is_misfit(outcome), outcome.is_ok()))
        .unwrap_or(Ok(0))
}

fn print_logs(
    options: &Options,
    env: &Environment,
    (job, dir, role): (&RunDir, &RunDir, Option<String>),
    out: impl Write,
) -> Result<u8> {
    let pattern = options.grep.as_ref().map(|pattern| {
        RegexBuilder::new(pattern)
            .case_insensitive(options.ignore_case)
            .build()
    });
    let hosts = options.host.as_deref().map(rankrun_text::hostlist::expand);
    let reader = Reader {
        options,
        hosts: hosts.transpose().map_err(|why| anyhow!("--host: {why}"))?,
        pattern: pattern.transpose().context("--grep")?,
        run: Run::brief(job.clone(), rankrun_sys::process::host_name()).into(),
        queue: Queue::for_whole_records(env).into(),
        is_mirror: Remote::of(job).is_some(),
        told: None.into(),
        dir: dir.clone(),
        role,
    };
    let mut opened = VecDeque::new();
    let (attempts, history) = (reader.chosen_attempts()?, History::read(&reader.dir)?);
    for attempt in attempts {
        let (hosts, merged) = reader.open(&history, attempt)?;
        if options.attempt != Some(Attempts::All) {
            reader.require_ranks(&hosts, attempt)?;
        }
        opened.push_back((attempt, hosts, merged));
    }
    let is_long = || {
        opened
            .iter()
            .map(|(.., merged)| merged.length())
            .sum::<u64>()
            > TERMINAL_BYTES
    };
    let on_terminal = io::stdout().is_terminal();
    let is_cut = options.tail.is_none()
        && !options.all
        && options.grep.is_none()
        && on_terminal
        && is_long();
    if let Some(count) = options.tail.or(is_cut.then_some(TERMINAL_LINES)) {
        opened
            .iter_mut()
            .rev()
            .fold(count, |left, (.., merged)| reader.rewind(merged, left));
    }
    let style = Style {
        json: options.json,
        fold: options.fold,
        timestamps: options.timestamps,
        prefix: !matches!(&options.rank[..], [only] if only.start() == only.end())
            || reader.role.is_some() && reader.role != options.role.role,
        on_terminal,
    };
    let mut printer = Printer::new(out, style, reader.role.clone());
    let mut has_several = opened.len() > 1;
    while let Some((attempt, hosts, mut merged)) = opened.pop_front() {
        printer.begin(attempt, hosts, has_several)?;
        let next = reader.print(attempt, &mut merged, &mut printer)?;
        if let Some(next) = next.filter(|_| opened.is_empty()) {
            let (hosts, merged) = reader.open(&History::read(&reader.dir)?, next)?;
            opened.push_back((next, hosts, merged));
            has_several = true;
        }
    }
    if is_cut && !options.follow {
        writeln!(
            crate::views::stderr(),
            "rankrun: these are the last {TERMINAL_LINES} lines; --all or a pipe gets them all"
        )?;
    }
    Ok(0)
}
