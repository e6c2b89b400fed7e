//! `rankrun top`: feeds a [`Screen`] with keys and readings, and draws it.

use super::status::{Choice, Watched};
use crate::views;
use crate::views::top::{Screen, ScreenRequest};
use anyhow::{Result, bail};
use rankrun_model::{Attempt, Environment};
use rankrun_rundir::analysis::Status;
use rankrun_rundir::{Breaks, Merged, RunDir};
use rankrun_text as text;
use ratatui::DefaultTerminal;
use ratatui::crossterm::event::{self, KeyEvent};
use std::io::{self, IsTerminal};
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::mpsc::{self, Sender};
use std::thread;
use std::time::{Duration, Instant};

const LOG_LINES: usize = 2000;
/// Reading takes at most this share of the time, since a login node is shared.
const PAUSE_PER_READING: u32 = 10;

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    choice: Choice,
    /// The time between readings
    #[arg(long, value_name = "DURATION", default_value = "1s", value_parser = text::parse_duration)]
    every: Duration,
    /// Print one reading as JSON, as `rankrun status` does
    #[arg(long)]
    json: bool,
}

enum Input {
    Key(KeyEvent),
    Redraw,
    Status(Box<Result<Status>>),
    Stack(u32, String),
    TerminalGone,
}

fn log_tail(dir: &RunDir, attempt: u32, rank: u32) -> Vec<String> {
    let mut lines = Vec::new();
    Merged::new(dir.logs(), Attempt(attempt), Breaks::Newline, |stream| {
        stream.rank.0 == rank
    })
    .rewind(|line| {
        lines.push(line.visible());
        lines.len() < LOG_LINES
    });
    lines.reverse();
    lines
}

fn stack(dir: &Path, rank: u32) -> io::Result<String> {
    let mut command = Command::new(std::env::current_exe()?);
    let said = command
        .args(["stacks", "--rank", &rank.to_string(), "--"])
        .arg(dir)
        .stdin(Stdio::null())
        .output()?;
    Ok(text::decode(&[said.stdout, said.stderr].concat()).into())
}

fn read_keys(inbox: &Sender<Input>) {
    while let Ok(event) = event::read() {
        let _ = inbox.send(event.as_key_press_event().map_or(Input::Redraw, Input::Key));
    }
    let _ = inbox.send(Input::TerminalGone);
}

fn read_run(mut run: Watched, every: Duration, inbox: &Sender<Input>) {
    let mut took = Duration::ZERO;
    loop {
        thread::sleep(every.max(took * PAUSE_PER_READING));
        let began = Instant::now();
        run.refresh();
        let _ = inbox.send(Input::Status(Box::new(run.status())));
        took = began.elapsed();
    }
}

fn watch(
    terminal: &mut DefaultTerminal,
    run: Watched,
    mut screen: Screen,
    every: Duration,
) -> Result<()> {
    let (inbox, inputs) = mpsc::channel();
    let (for_keys, for_run) = (inbox.clone(), inbox.clone());
    thread::spawn(move || read_keys(&for_keys));
    thread::spawn(move || read_run(run, every, &for_run));
    loop {
        terminal.draw(|frame| screen.draw(frame))?;
        // All that is waiting is taken before the next frame, so that a held key does not lag.
        for input in [inputs.recv()?].into_iter().chain(inputs.try_iter()) {
            let wish = match input {
                Input::Key(key) => screen.press(key),
                Input::Status(status) => {
                    screen.update(status.map_err(|error| format!("{error:#}")))
                }
                Input::Stack(rank, text) => {
                    screen.show_stack(rank, &text);
                    None
                }
                Input::Redraw => None,
                Input::TerminalGone => Some(ScreenRequest::Quit),
            };
            let dir = RunDir::at(screen.run_dir());
            match wish {
                Some(ScreenRequest::Quit) => return Ok(()),
                Some(ScreenRequest::Log { attempt, rank }) => {
                    screen.show_log(log_tail(&dir, attempt, rank))
                }
                Some(ScreenRequest::Stack(rank)) => {
                    let (inbox, dir) = (inbox.clone(), dir.path().to_owned());
                    let ask = move || stack(&dir, rank).unwrap_or_else(|error| error.to_string());
                    thread::spawn(move || inbox.send(Input::Stack(rank, ask())).is_ok());
                }
                None => {}
            }
        }
    }
}

pub fn run(options: &Options, env: &Environment) -> Result<u8> {
    let run = options.choice.open(
        crate::runs::select_run(env, options.choice.run.as_deref())?,
        env,
    )?;
    let status = run.status()?;
    if options.json {
        views::print_json(&status)?;
        return Ok(0);
    } else if !io::stdout().is_terminal() {
        bail!("top needs a terminal; `rankrun status --nodes --ranks` prints the same tables");
    }
    let mut terminal = ratatui::try_init()?;
    let outcome = watch(&mut terminal, run, Screen::new(status), options.every);
    let _ = ratatui::try_restore();
    outcome.map(|()| 0)
}
