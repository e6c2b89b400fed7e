//! Does the I/O that the coordinator asks for: records, queries, MPI launchers and the end of the run.

mod finish;
mod run;
mod start;

use crate::journal::Journal;
use crate::remote_output::RemoteOutput;
use crate::supervision::{Incoming, Work};
use crate::view::{View, render};
use crate::webhook::Webhook;
use rankrun_control::coordinator::{Command, FIRST_QUERY, Input};
use rankrun_control::group::GroupTask;
use rankrun_control::wire::{Link, MpiLaunch};
use rankrun_model::{EventKind, GroupId, Interrupt, RunInfo, Signal, StopMode, Summary};
use rankrun_output::Hub;
use rankrun_scheduler::mpi::MpiRun;
use rankrun_scheduler::{Departure, Launch};
use rankrun_sys::Ignore;
use rankrun_sys::channel::Inbox;
use rankrun_sys::process::{SignalEvent, SignalEvents, Worker};
use rankrun_text as text;
use std::rc::Rc;

use tokio::sync::{mpsc, oneshot};
use tokio::task::spawn_local;

struct Group {
    journal: Journal,
    /// Dropped when the attempt of an MPI job ends.
    mpi_attempt: Option<oneshot::Sender<()>>,
}

pub struct Driver {
    /// Tells this coordinator from any other that answers at the same address.
    pub identity: u64,
    launch: Rc<Launch>,
    view: View,
    worker: Rc<Worker>,
    run: RunInfo,
    console: Rc<Hub>,
    /// In a job without roles, the one group's record is the job's.
    job_journal: Option<Journal>,
    groups: Vec<Group>,
    pub inbox: Inbox<Incoming>,
    work: async_channel::Receiver<Work>,
    /// Each task that the end of the run waits for holds a clone.
    busy: Option<mpsc::Sender<()>>,
    all_done: mpsc::Receiver<()>,
    remote_output: Rc<RemoteOutput>,
    store: Option<rankrun_store::Server>,
    own_agent: Option<mpsc::UnboundedSender<SignalEvent>>,
    /// The secret and the port for agents that rankrun starts.
    agent_endpoint: Option<(rankrun_transport::Secret, u16)>,
    /// The user has asked for the end at once.
    is_hurried: bool,
    /// The run is to go on with a launcher in this one's place.
    awaits_replacement: bool,
}

impl Driver {
    fn group(&mut self, id: GroupId) -> &mut Group {
        &mut self.groups[id.0 as usize]
    }

    pub fn tell(&self, input: Input) {
        self.inbox.send(Incoming::Input(input));
    }

    /// Runs `work` beside the driver, and gives the coordinator what comes of it.
    fn spawn(&self, work: impl AsyncFnOnce(&Launch, &Worker) -> Option<Input> + 'static) {
        let (launch, worker, inbox) = (
            Rc::clone(&self.launch),
            Rc::clone(&self.worker),
            self.inbox.clone(),
        );
        spawn_local(async move {
            work(&launch, &worker)
                .await
                .map(|input| inbox.send(Incoming::Input(input)))
        });
    }

    /// Runs the job to its end, and prints and records how it ended.
    pub async fn run(mut self, mut signals: SignalEvents) -> (Summary, Departure) {
        let mut concluded = None::<Summary>;
        loop {
            tokio::select! {
                biased;
                Some(signal) = signals.recv() => self.handle_signal(signal),
                Ok(work) = self.work.recv() => match work {
                    Work::Command(Command::Group(id, GroupTask::RecordOutcome(summary))) => {
                        let summary = self.group(id).journal.conclude(summary);
                        match &mut self.job_journal {
                            Some(journal) => journal.note_killed(&summary.killed),
                            None => concluded = Some(summary),
                        }
                    }
                    Work::Command(Command::Exit { mut summary, requeue }) => {
                        if let Some(last) = concluded { (summary.startup, summary.killed) = (last.startup, last.killed); }
                        let departure = if self.awaits_replacement && summary.exit_code != 0 { Departure::Replaceable } else { Departure::Decided };
                        return (self.finish(summary, requeue, signals).await, departure);
                    }
                    work => self.carry_out(work),
                },
            }
        }
    }

    fn handle_signal(&mut self, event: SignalEvent) {
        self.is_hurried |= matches!(
            event,
            SignalEvent::Interrupt(Interrupt {
                mode: StopMode::Immediate,
                ..
            })
        );
        match (event, &self.own_agent) {
            (SignalEvent::Interrupt(interrupt), _) => {
                if (interrupt.signal, interrupt.mode) == (Signal::INT, StopMode::Graceful) {
                    self.console
                        .say("stopping; press Ctrl-C again to kill at once");
                }
                self.tell(Input::Interrupt(interrupt));
            }
            (SignalEvent::GuardGone, _) => self.tell(Input::Interrupt(Interrupt {
                signal: Signal::KILL,
                mode: StopMode::Immediate,
            })),
            // Whoever started a launcher on each node signals each of them.
            (_, Some(agent)) => drop(agent.send(event)),
            (SignalEvent::Pass(signal), None) => self.tell(Input::Signal(signal)),
            (SignalEvent::Resize | SignalEvent::Stopped(..), None) => {}
        }
    }

    fn carry_out(&mut self, work: Work) {
        match work {
            Work::Output(id, stream) => self.remote_output.connected(id, stream),

            Work::StoreClient(stream, peer, probation) => {
                let stream =
                    tokio::net::TcpStream::from_std(stream).ignore("taking a client of the store");
                if let Some((store, stream)) = self.store.as_ref().zip(stream) {
                    store.accept(stream, peer, probation);
                }
            }
            Work::Command(Command::Admitted(_, group, Link::Direct)) => {
                self.group(group).journal.expect_own_node()
            }
            Work::Command(Command::Admitted(id, group, _)) => {
                let hub = Rc::clone(&self.group(group).journal.hub);
                let spec = &self.launch.job.groups[group.0 as usize];
                let is_outside = self
                    .launch
                    .state
                    .containers
                    .get(&spec.name)
                    .is_some_and(|state| !state.entered);
                let container = spec.container.as_ref().filter(|_| is_outside);
                self.remote_output.admit(
                    id,
                    hub,
                    container
                        .map(|container| container.mounts.clone())
                        .unwrap_or_default(),
                );
            }
            Work::Command(Command::Notice(text)) => {
                if let Some(journal) = &mut self.job_journal {
                    journal.late_event(EventKind::Notice { text })
                }
            }
            Work::Command(Command::Answer(name, answer)) => {
                if let Some(journal) = &self.job_journal {
                    journal
                        .recorder
                        .with_dir(move |dir| dir.answer(&name, &answer))
                }
            }
            Work::Command(Command::AwaitReplacement) => self.awaits_replacement = true,
            Work::Command(Command::StartOver(theirs)) => {
                rankrun_sys::report(format_args!(
                    "the other nodes have been waiting, so their run {} goes on here",
                    theirs.id
                ));
                let message = run::StartOver {
                    own: self.run.clone(),
                    theirs,
                };
                self.worker
                    .start_over(&serde_json::to_string(&message).unwrap_or_default())
            }
            Work::Command(Command::Lost(id)) => self.remote_output.give_up_on(id),
            Work::Command(Command::Group(id, task)) => self.carry_out_for(id, task),
            Work::Command(Command::QueryAllocation { round, timeout }) => {
                self.spawn(async move |launch, worker| {
                    let status = launch
                        .allocation
                        .status(&worker.children, timeout, round == FIRST_QUERY)
                        .await;
                    Some(Input::Allocation {
                        round,
                        clock: jiff::Timestamp::now().as_second(),
                        status,
                    })
                })
            }
            Work::Command(Command::QueryDrained) => self.spawn(async |launch, worker| {
                Some(Input::Drained(
                    launch.allocation.drained_nodes(&worker.children).await,
                ))
            }),
            Work::Command(Command::QueryStopReason) => self.spawn(async |launch, worker| {
                Some(Input::StopReason(
                    launch.allocation.stop_reason(&worker.children).await,
                ))
            }),
            Work::Command(Command::Send(..) | Command::Close(_) | Command::Exit { .. }) => {}
        }
    }

    fn carry_out_for(&mut self, id: GroupId, task: GroupTask) {
        let journal = &mut self.group(id).journal;
        match task {
            GroupTask::Record(event) => journal.event(event),
            GroupTask::RecordPlans(attempt, ranks) => journal.plans(attempt, ranks),
            GroupTask::RecordSamples(host, samples) => {
                for (time, sample) in samples {
                    journal.recorder.sample(host.clone(), time, sample)
                }
            }
            GroupTask::RecordUpload { node, host, upload } => {
                journal.upload(host, upload);
                let (recorder, inbox) = (journal.recorder.clone(), self.inbox.clone());
                recorder.with_dir(move |_| {
                    inbox.send(Incoming::Input(Input::Recorded(id, node)));
                    Ok(())
                });
            }
            GroupTask::RecordDiff(attempt, diff) => journal.recorder.with_dir(move |dir| {
                dir.write(
                    &format!("code/attempt-{attempt}.diff"),
                    text::to_os(&diff).as_encoded_bytes(),
                )
            }),
            GroupTask::RecordStacks(dump) => journal.recorder.json("stacks.json".into(), dump),
            GroupTask::Answer(name, answer) => journal
                .recorder
                .with_dir(move |dir| dir.answer(&name, &answer)),
            GroupTask::AnnounceRestart(cause, counted) => {
                self.notify(id, |webhook| webhook.restart(&cause, &counted))
            }
            GroupTask::AnnounceHold(summary, hold) => {
                let run = self.run.clone();
                self.console.print(render(|| {
                    (self.view.closing)(&summary, Some(&run))
                        + &(self.view.held)(&self.launch, &run, hold)
                }));
                self.notify(id, |webhook| webhook.held(&summary, hold));
            }
            GroupTask::StartAgents {
                generation,
                positions,
            } => self.start_agents_of(id, generation, positions),
            GroupTask::StartMpi(ranks) => self.start_mpi(id, ranks),
            GroupTask::StopMpi | GroupTask::RecordOutcome(_) => self.group(id).mpi_attempt = None,
        }
    }

    fn notify(&self, id: GroupId, message: impl FnOnce(&Webhook) -> serde_json::Value) {
        if let Some(webhook) = self.webhook() {
            let message = message(&webhook);
            self.spawn(async move |_, _| {
                let text = webhook.post(message).await?;
                Some(Input::Event(id, EventKind::Notice { text }))
            });
        }
    }

    fn webhook(&self) -> Option<Webhook> {
        let job = &self.launch.job;
        Some(Webhook {
            url: job.webhook.clone()?,
            name: job.name.clone(),
            run: self.run.clone(),
        })
    }

    fn start_mpi(&mut self, id: GroupId, ranks: MpiLaunch) {
        let ((attempt_runs, ended), busy) = (oneshot::channel(), self.busy.clone());
        let group = self.group(id);
        group.mpi_attempt = Some(attempt_runs);
        let (hub, run) = (
            Rc::clone(&group.journal.hub),
            group.journal.run.uuid.clone(),
        );
        self.spawn(async move |launch, worker| {
            let (group, print) = (launch.groups().nth(id.0 as usize)?, |line| hub.print(line));
            let cause = MpiRun {
                launch,
                group,
                run: &run,
                children: &worker.children,
                print: &print,
            }
            .run(&ranks, ended)
            .await;
            drop(busy);
            Some(Input::MpiLauncherEnded(
                id,
                ranks.attempt,
                cause.masked(&launch.job.masker(&launch.env)),
            ))
        });
    }
}
