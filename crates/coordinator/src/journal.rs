//! Puts what happens into the run directory, and what a user should see on the console.

use base64::prelude::{BASE64_STANDARD, Engine};
use rankrun_control::PendingEvent;
use rankrun_control::wire::Upload;
use rankrun_model::spec::GroupSpec;
use rankrun_model::{
    Attempt, Code, Event, EventKind, FORMAT, Leftover, NodeId, RankPlan, RunInfo, StartupClock,
    Summary,
};
use rankrun_output::Hub;
use rankrun_rundir::stored::StoredJob;
use rankrun_rundir::{NewRun, Recorder, RunDir};
use rankrun_scheduler::Launch;
use std::collections::{BTreeSet, HashMap};
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

/// A console that is not read keeps these in memory.
const MOST_SHOWN_OF_A_STEP: usize = 8 << 20;

/// The event log has them all.
const MOST_KILLED_IN_SUMMARY: usize = 64;

pub struct Journal {
    pub recorder: Recorder,
    pub hub: Rc<Hub>,
    pub run: RunInfo,
    /// The node whose agent is in this process. What it says needs no host name.
    own_node: Option<NodeId>,
    /// The attempt and the number that the next event about the whole group gets.
    next: (Attempt, u64),
    /// It begins what is said of a role.
    prefix: String,
    role: Option<rankrun_model::spec::Role>,
    /// A role's address and first port, for the console.
    listening: String,
    clock: StartupClock,
    /// The banner goes on once the ranks have their numbers.
    announces_attempts: bool,
    prints_events: bool,
    awaits_own_node: bool,
    /// Bytes, by host and step.
    shown_of_steps: HashMap<(String, String), usize>,
    /// The code at submission, or else in the latest attempt.
    known_code: Option<(Code, String)>,
    killed: Vec<Leftover>,
    /// The run has been restarted or has used checkpoints, so its summary says what that cost.
    pub has_recovery: bool,
    /// A held job expects a request.
    pub is_held: Arc<AtomicBool>,
    /// The lists of preloaded packages that have been announced.
    preloaded: BTreeSet<Vec<String>>,
}

/// `job.json` and `env.txt`, without their secrets.
fn record_inputs(recorder: &Recorder, launch: &Launch, group: Option<&GroupSpec>) {
    let (job, draft, state, env) = (
        launch.job.clone(),
        launch.job.as_draft(group),
        launch.state.clone(),
        launch.env.clone(),
    );
    recorder.inputs(move |dir| {
        let masker = job.masker(&env);
        dir.write_job(&StoredJob::new(&draft, &state, &masker).0)?;
        let line = |(name, value): (&String, &String)| {
            format!(
                "{name}={}\n",
                masker.variable(name, value).replace('\n', "\\n")
            )
        };
        dir.write(
            "env.txt",
            env.iter().map(line).collect::<String>().as_bytes(),
        )
    });
}

fn decode(base64: &str) -> std::io::Result<Vec<u8>> {
    BASE64_STANDARD
        .decode(base64)
        .map_err(std::io::Error::other)
}

impl Journal {
    /// Without `group`, it is the record of a job whose roles have records of their own.
    pub fn open(new: NewRun, launch: &Launch, group: Option<&GroupSpec>) -> std::io::Result<Self> {
        let (run, hub) = (
            new.info.clone(),
            Hub::for_run(new.dir.logs(), new.retention, launch.state.is_detached)?,
        );
        // A requeued job goes on where its record ends.
        let recorded = if group.is_none() {
            new.dir.events().map_or(0, Iterator::count)
        } else {
            0
        };
        let recorder = Recorder::start(new)?;
        record_inputs(&recorder, launch, group);
        Ok(Self {
            recorder,
            hub,
            run,
            own_node: None,
            next: (Attempt(0), recorded as u64),
            prefix: group
                .filter(|group| group.role.is_some())
                .map(|group| format!("{}: ", group.name))
                .unwrap_or_default(),
            role: group.and_then(|group| group.role.clone()),
            listening: String::new(),
            clock: StartupClock::default(),
            awaits_own_node: false,
            shown_of_steps: HashMap::new(),
            killed: Vec::new(),
            has_recovery: false,
            is_held: Arc::default(),
            preloaded: BTreeSet::new(),
            known_code: launch
                .state
                .submission
                .as_ref()
                .and_then(|submission| Some((submission.code.clone()?, "at submission".into()))),
            announces_attempts: group.is_some_and(|group| group.behaviour.is_described),
            prints_events: group.is_some_and(|group| group.logs.print_events),
        })
    }

    pub fn upload(&mut self, host: String, upload: Upload) {
        match upload {
            Upload::StepOutput { step, lines } => {
                self.show_step_output(&host, &step, &lines);
                self.recorder
                    .with_dir(move |dir| dir.append_step_output(&host, &step, &lines));
            }
            Upload::Dump {
                attempt,
                name,
                base64,
            } => self
                .recorder
                .with_dir(move |dir| dir.append_dump(attempt, &name, &decode(&base64)?)),
            Upload::RayLog {
                attempt,
                name,
                base64,
            } => self
                .recorder
                .with_dir(move |dir| dir.append_ray_log(attempt, &host, &name, &decode(&base64)?)),
        }
    }

    fn say(&self, text: &str) {
        let prefix = if text.starts_with(&self.prefix) {
            ""
        } else {
            &self.prefix
        };
        self.hub.say(&rankrun_text::after_level(text, prefix));
    }

    fn show_step_output(&mut self, host: &str, step: &str, lines: &[String]) {
        let shown = self
            .shown_of_steps
            .entry((host.into(), step.into()))
            .or_default();
        if *shown > MOST_SHOWN_OF_A_STEP {
            return;
        }
        *shown += lines.iter().map(|line| line.len() + 1).sum::<usize>();
        let lines = lines
            .iter()
            .map(|line| format!("[{}{host} {step}] {line}", self.prefix));
        self.hub.print(lines.collect::<Vec<_>>().join("\n"));
        if *shown > MOST_SHOWN_OF_A_STEP {
            self.hub.say(&format!(
                "the rest of the output of {step} on {host} is under steps/ in the run directory"
            ));
        }
    }

    pub fn plans(&self, attempt: Attempt, ranks: Vec<RankPlan>) {
        self.recorder.with_dir(move |dir| {
            let amended = ranks
                .first()
                .map_or(Ok(()), |rank| dir.amend_environment(rank));
            dir.write_json(
                &RunDir::plan_name(attempt),
                &serde_json::json!({"format": FORMAT, "ranks": ranks}),
            )
            .and(amended)
        });
    }

    pub fn event(
        &mut self,
        PendingEvent {
            attempt,
            node,
            host,
            seq,
            kind,
        }: PendingEvent,
    ) {
        if matches!(kind, EventKind::NodeJoined { .. }) && std::mem::take(&mut self.awaits_own_node)
        {
            self.own_node = node;
        }
        if node.is_none() {
            self.next = (attempt, seq + 1);
        }
        self.has_recovery |= attempt.0 > 0
            || matches!(
                kind,
                EventKind::CheckpointSaved { .. }
                    | EventKind::AttemptStarted {
                        checkpoint: Some(_),
                        ..
                    }
            );

        let on_host = host
            .as_ref()
            .filter(|_| node != self.own_node)
            .map(|host| format!("{host}: "))
            .unwrap_or_default();
        match (&kind, node) {
            (EventKind::Notice { text }, _) => self.say(&rankrun_text::after_level(text, &on_host)),
            (EventKind::Held { .. }, _) => self.is_held.store(true, Ordering::Relaxed),
            (EventKind::Listening { endpoint }, _) => {
                let first = self
                    .role
                    .as_ref()
                    .and_then(|role| endpoint.ports.get(role.ports.first()?));
                self.listening = first
                    .map(|port| format!(", at {}", endpoint.address.with_port(*port)))
                    .unwrap_or_default();
            }
            (EventKind::Ready { seconds }, _)
                if self.role.as_ref().is_some_and(|role| role.ready.is_some()) =>
            {
                self.say(&format!("ready after {seconds:.1} s{}", self.listening))
            }
            (EventKind::Released, _) => self.is_held.store(false, Ordering::Relaxed),
            (EventKind::Preloaded { modules, .. }, _) if self.preloaded.insert(modules.clone()) => {
                self.say(&match &modules[..] {
                    [] => "preloaded nothing".into(),
                    _ => format!("preloaded {}", modules.join(", ")),
                })
            }
            (EventKind::OutputLost(loss), _) => self.say(&format!("warning: {on_host}{loss}")),

            (EventKind::LeftoversKilled { processes }, _) => self.note_killed(processes),
            (EventKind::CodeRecorded { code }, _) => {
                if let Some((known, when)) = self
                    .known_code
                    .replace((code.clone(), format!("in attempt {attempt}")))
                    .filter(|(known, _)| known != code)
                {
                    self.say(&format!("warning: the code has changed: attempt {attempt} runs {code}, but {when} it was {known}\n  hint: `snapshot` in the job file keeps the code as it was"));
                }
            }
            (EventKind::NodeRefused { peer, reason }, _) => {
                self.say(&format!("warning: refused {peer}: {reason}"))
            }
            (EventKind::Checked { findings, .. }, _)
                if !findings.is_empty() && findings.iter().all(|finding| !finding.stops) =>
            {
                self.say(&format!(
                    "warning: the checks found:\n{}",
                    rankrun_model::findings::report(findings).trim_end()
                ))
            }
            (
                EventKind::AttemptStarted {
                    members,
                    main_address,
                    main_port,
                    ..
                },
                _,
            ) if self.announces_attempts => {
                let ranks: u32 = members.iter().map(|member| member.place.procs).sum();
                let (ranks, nodes) = (
                    rankrun_text::counted(ranks, "rank"),
                    rankrun_text::counted(members.len(), "node"),
                );
                let (main, address) = (&members[0].host, main_address.with_port(*main_port));
                self.say(&match self.role {
                    Some(_) => format!(
                        "starting {ranks} on {}",
                        rankrun_text::listed(&Vec::from_iter(
                            members.iter().map(|member| &member.host)
                        ))
                    ),
                    None => format!(
                        "starting {ranks} on {nodes}; the main node is {main}, at {address}"
                    ),
                })
            }
            _ => {}
        }
        let event = Event {
            time: jiff::Timestamp::now(),
            attempt,
            node,
            host,
            seq,
            kind,
        };
        if self.prints_events {
            self.hub
                .print(serde_json::to_string(&event).unwrap_or_default());
        }
        self.clock.observe(&event);
        self.recorder.event(event);
    }

    /// For an event that comes when the coordinator has ended.
    pub fn late_event(&mut self, kind: EventKind) {
        let (attempt, seq) = self.next;
        self.event(PendingEvent {
            attempt,
            node: None,
            host: None,
            seq,
            kind,
        });
    }

    /// The next node that joins is the one in this process.
    pub fn expect_own_node(&mut self) {
        self.awaits_own_node = true;
    }

    /// What ranks have left running.
    pub fn note_killed(&mut self, processes: &[Leftover]) {
        self.killed.extend_from_slice(processes);
        self.killed.sort_by_key(|process| !process.was_busy);
        self.killed.truncate(MOST_KILLED_IN_SUMMARY);
    }

    /// Records the outcome, with where the start's time went.
    pub fn conclude(&self, summary: Summary) -> Summary {
        let summary = Summary {
            startup: self.clock.read().map(Box::new),
            killed: self.killed.clone(),
            ..summary
        };
        self.recorder.summary(summary.clone());
        summary
    }
}
