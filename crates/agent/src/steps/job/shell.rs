//! Runs a step in a shell: its output goes to the coordinator, and its variables come back.

use super::Runner;
use rankrun_control::supervisor::Input;
use rankrun_control::wire::{ToCoordinator, Upload};
use rankrun_model::secrets::Masker;
use rankrun_model::spec::Origin;
use rankrun_model::{Cause, Changes, Environment, ExitStatus, Kind, Signal};
use rankrun_sys::Ignore;
use rankrun_sys::process::{self, Child, Children, limits};
use rankrun_text as text;
use rankrun_text::Word;
use std::cell::RefCell;
use std::collections::VecDeque;
use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Read, Write};
use std::path::PathBuf;
use std::process::Stdio;
use std::rc::Rc;
use std::time::Duration;
use tempfile::NamedTempFile;

/// From TERM to KILL, for a step that has run out of time.
const GRACE: Duration = Duration::from_secs(5);

const LONGEST_LINE: usize = 16 << 10;
const EVIDENCE_LINES: usize = 10;
/// Reads that empty the largest pipe.
const DRAIN_READS: usize = 128;

/// A call of one of the actions in `step.sh`.
pub struct Call<'a> {
    /// For the log file and the console.
    pub name: &'a str,
    pub action: &'a str,
    pub arguments: Vec<OsString>,
    pub timeout: Duration,
    /// Variables for this step alone.
    pub extra: Environment,
    /// Where the script in the first argument was typed.
    pub origin: Option<&'a Origin>,
}

impl<'a> Call<'a> {
    pub fn new(name: &'a str, action: &'a str, arguments: &[impl Word], timeout: Duration) -> Self {
        Self {
            name,
            action,
            arguments: arguments.iter().map(Word::to_word).collect(),
            timeout,
            extra: Environment::new(),
            origin: None,
        }
    }
}

pub struct Finished {
    pub status: ExitStatus,
    pub changes: Changes,
    pub cwd: Option<PathBuf>,
    pub last_lines: Vec<String>,
    /// The job file and its line at which the step ended.
    place: Option<String>,
}

/// Sends a step's output on in whole lines, without secrets.
struct Transcript {
    step: String,
    supervisor: rankrun_sys::channel::Inbox<Input>,
    masker: Masker,
    /// The shell names the temporary file, where the user knows only the job file.
    renamed: Option<(String, String)>,
    unfinished: Vec<u8>,

    last_lines: VecDeque<String>,
}

impl Transcript {
    /// `Ok(false)` is the end.
    fn read(&mut self, mut pipe: &File) -> io::Result<bool> {
        let mut buffer = [0; 32 << 10];
        let length = pipe.read(&mut buffer)?;
        self.unfinished.extend(&buffer[..length]);
        let whole = match self.unfinished.iter().rposition(|byte| *byte == b'\n') {
            Some(end) if length > 0 => end + 1,
            None if length > 0 && self.unfinished.len() < LONGEST_LINE => 0,
            _ => self.unfinished.len(),
        };
        self.send(whole);
        Ok(length > 0)
    }

    fn send(&mut self, length: usize) {
        let bytes: Vec<u8> = self.unfinished.drain(..length).collect();
        let mut masked = self.masker.output(&text::decode(&bytes));
        if let Some((temporary, typed)) = &self.renamed {
            masked = masked.replace(temporary, typed);
        }
        let lines: Vec<String> = masked.lines().map(String::from).collect();
        let last = &lines[lines.len().saturating_sub(EVIDENCE_LINES)..];
        self.last_lines.extend(last.iter().cloned());
        let excess = self.last_lines.len().saturating_sub(EVIDENCE_LINES);
        self.last_lines.drain(..excess);
        if lines.is_empty() {
            return;
        }
        let step = self.step.clone();
        self.supervisor
            .send(Input::Send(ToCoordinator::Upload(Upload::StepOutput {
                step,
                lines,
            })));
    }
}

/// Kills the step's process group if its stage is cancelled.
struct Running<'a>(&'a Children, Child);

impl Running<'_> {
    /// `None` if it had to be ended.
    async fn exit_within(&mut self, timeout: Duration) -> Option<ExitStatus> {
        let Self(children, child) = self;
        if let Ok(status) = rankrun_sys::tasks::timeout(timeout, child.exit()).await {
            return Some(status);
        }
        children.signal_group(child.pid, Signal::TERM);
        rankrun_sys::tasks::timeout(GRACE, child.exit())
            .await
            .ignore("waiting for a step to exit");
        None
    }
}

impl Drop for Running<'_> {
    fn drop(&mut self) {
        self.0.signal_group(self.1.pid, Signal::KILL);
    }
}

/// What turns `given` into the content of `/proc/self/environ`, less the shell's own doing.
fn changes_in(environ: &[u8], given: &Environment, origin: &str) -> (Changes, Option<PathBuf>) {
    const SHELLS_OWN: [&str; 5] = ["_", "OLDPWD", "PS1", "PWD", "SHLVL"];
    let entries = environ.split(|byte| *byte == 0).filter_map(|entry| {
        let entry =
            text::from_os(<std::ffi::OsStr as std::os::unix::ffi::OsStrExt>::from_bytes(entry));
        let (name, value) = entry.split_once('=')?;
        Some((name.to_owned(), value.to_owned()))
    });
    let after: Environment = entries.collect();
    // A step that ends in `exec` leaves nothing.
    if after.is_empty() {
        return Default::default();
    }
    let mut changes = Changes::between(given, &after, origin);
    changes.0.retain(|name, change| {
        let is_variable = rankrun_text::is_variable_name(name);
        let is_new_function = change.value.is_some() && !given.contains_key(name);
        let is_ours = SHELLS_OWN.contains(&name.as_str()) || name.starts_with("rankrun_");
        (is_variable || is_new_function) && !is_ours
    });
    (changes, after.get("PWD").map(|path| text::to_path(path)))
}

/// The line of the command that failed, if the shell has left it in `environ`, or else the script's first.
fn place_in(origin: &Origin, environ: &[u8]) -> String {
    let failed = environ.split(|byte| *byte == 0).find_map(|entry| {
        text::decode(entry.strip_prefix(b"rankrun_line=")?)
            .parse()
            .ok()
    });
    format!(
        "{}:{}",
        origin.file,
        failed.filter(|_| origin.keeps_lines).unwrap_or(origin.line)
    )
}

/// The words that start the shell for a job's own scripts.
pub fn shell_of(env: &Environment) -> Vec<OsString> {
    // Over ssh, Debian's bash would read ~/.bashrc.
    match rankrun_sys::command::on_path("bash", env) {
        Some(bash) => vec![bash.into(), "--norc".into()],
        None => vec!["/bin/sh".into()],
    }
}

impl Runner<'_> {
    /// A private file that goes when it is dropped.
    pub(super) fn temp_file(&self, suffix: &str, content: &str) -> Result<NamedTempFile, Cause> {
        let write = || {
            let folder = self.context.worker.temp_dir.path()?;
            let mut file = tempfile::Builder::new()
                .prefix("step-")
                .suffix(suffix)
                .tempfile_in(folder)?;
            file.write_all(text::to_os(content).as_encoded_bytes())?;
            io::Result::Ok(file)
        };
        write().map_err(|error| self.lacks(format!("a temporary file cannot be written: {error}")))
    }

    /// Blank lines before the text make the shell count lines as the job file does.
    pub(super) fn script_file(
        &self,
        text: &str,
        origin: Option<&Origin>,
    ) -> Result<NamedTempFile, Cause> {
        let blank = origin
            .filter(|origin| origin.keeps_lines)
            .map_or(0, |origin| origin.line.saturating_sub(1));
        self.temp_file(".sh", &("\n".repeat(blank as usize) + text))
    }

    /// Fails only where the step cannot start or runs out of time.
    pub(super) async fn attempt(&self, call: &Call<'_>, kind: Kind) -> Result<Finished, Cause> {
        let scope = self.scope();
        let mut env = scope.environment();
        env.extend(scope.step_variables());
        env.extend(call.extra.clone());
        let state = self.temp_file(".env", "")?;
        let transcript = Rc::new(RefCell::new(Transcript {
            step: call.name.into(),
            supervisor: self.context.supervisor.clone(),
            masker: scope.group.masker(&env),
            renamed: call.arguments.first().map(text::from_os).zip(
                call.origin
                    .filter(|origin| origin.keeps_lines)
                    .map(|origin| origin.file.clone()),
            ),
            unfinished: Vec::new(),

            last_lines: VecDeque::new(),
        }));
        let ended = self.run_shell(call, &state, &env, &transcript).await;
        let last_lines = Vec::from(transcript.borrow().last_lines.clone());
        let failed = |what: String| {
            Cause::new(
                kind,
                self.describe(
                    call.name,
                    what,
                    call.origin.map(|origin| place_in(origin, &[])),
                ),
            )
        };
        let status = match ended {
            Ok(Some(status)) => status,
            Ok(None) => {
                let what = format!("did not end within {}", text::duration(call.timeout));
                return Err(failed(what)
                    .shown_by(last_lines)
                    .advise("Give the step a longer timeout, if it needs one."));
            }
            Err(error) => return Err(failed(format!("cannot be started ({error})"))),
        };
        let environ = std::fs::read(state.path()).unwrap_or_default();
        let (changes, cwd) = changes_in(&environ, &env, call.name);
        // The step may have printed a secret that it has only just fetched.
        changes.apply(&mut env);
        let masker = scope.group.masker(&env);
        Ok(Finished {
            place: call.origin.map(|origin| place_in(origin, &environ)),
            status,
            changes,
            cwd,
            last_lines: last_lines.iter().map(|line| masker.output(line)).collect(),
        })
    }

    /// As [`Self::attempt`], where an exit status other than 0 is a failure too.
    pub(super) async fn call(&self, call: &Call<'_>, kind: Kind) -> Result<Finished, Cause> {
        let finished = self.attempt(call, kind).await?;
        if finished.status.succeeded() {
            Ok(finished)
        } else {
            Err(self.failure_of(call.name, finished, kind))
        }
    }

    fn describe(&self, name: &str, what: impl std::fmt::Display, place: Option<String>) -> String {
        let place = place
            .map(|place| format!(", at {place}"))
            .unwrap_or_default();
        format!("{name} {what} on {}{place}", self.facts.host)
    }

    pub(super) fn failure_of(&self, name: &str, finished: Finished, kind: Kind) -> Cause {
        let what = self.describe(name, finished.status, finished.place);
        let cause = Cause::new(kind, what).shown_by(finished.last_lines);
        if cause.evidence.is_empty() {
            cause.advise("It printed nothing.  A hook ends at its first failing command.")
        } else {
            cause.advise("Its whole output is under steps/ in the run directory.")
        }
    }

    async fn run_shell(
        &self,
        call: &Call<'_>,
        state: &NamedTempFile,
        env: &Environment,
        transcript: &Rc<RefCell<Transcript>>,
    ) -> io::Result<Option<ExitStatus>> {
        let shell = shell_of(&self.context.config.env);
        let state = text::from_os(state.path());
        let lead = [
            "-c",
            include_str!("step.sh"),
            call.name,
            &state,
            call.action,
        ]
        .map(text::to_os);
        let mut command = process::command(&[&shell[..], &lead, &call.arguments].concat(), env);
        let (reader, writer) = io::pipe()?;
        command
            .current_dir(&self.facts.cwd)
            .stdin(Stdio::null())
            .stdout(writer.try_clone()?)
            .stderr(writer);
        nix::fcntl::fcntl(&reader, nix::fcntl::F_SETFL(nix::fcntl::OFlag::O_NONBLOCK))?;
        let pipe = Rc::new(process::readable(File::from(std::os::fd::OwnedFd::from(
            reader,
        )))?);
        let children = &self.context.worker.children;
        let child = children.spawn_with(
            command,
            Signal::KILL,
            limits::setter(&self.facts.prepared.limits),
        )?;
        // A daemon that the step starts may write for as long as the job runs.
        let (source, sink) = (Rc::clone(&pipe), Rc::clone(transcript));
        let mut holds_uploads = self.context.holds_uploads.subscribe();
        tokio::task::spawn_local(async move {
            while let Ok(mut ready) = source.readable().await {
                holds_uploads
                    .wait_for(|holds| !holds)
                    .await
                    .ignore("waiting for the coordinator");
                match ready.try_io(|pipe| sink.borrow_mut().read(pipe.get_ref())) {
                    Ok(Ok(true)) | Err(_) => tokio::task::yield_now().await,
                    Ok(_) => return,
                }
            }
        });
        let status = Running(children, child).exit_within(call.timeout).await;
        let mut transcript = transcript.borrow_mut();
        (0..DRAIN_READS)
            .take_while(|_| matches!(transcript.read(pipe.get_ref()), Ok(true)))
            .count();
        let rest = transcript.unfinished.len();
        transcript.send(rest);
        Ok(status)
    }
}
