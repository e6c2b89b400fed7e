//! `restart`, `deadline` and `notify`.

use super::command;
use crate::file::section::{Section, keys};
use crate::file::shape::Shape::*;
use crate::file::shape::{Field, SWITCH, Shape};
use crate::values::{positive_duration, set, webhook_url};
use rankrun_model::Signal;
use rankrun_model::spec::{Deadline, JobSpec, NodeCount, Restart};
use rankrun_text::ParseError;

pub const RESTART: Section<Restart> = keys! { |reader, node, restart|
    "max": Text, "How often all ranks may be restarted" => set(&mut restart.max, reader.count(node));
    "spares": Text, "Nodes on top of `nodes`, to take the place of bad ones"
        => set(&mut restart.spares, reader.count(node).map(|count| count.min(NodeCount::MOST)));
    "backoff": Text, "The first wait between attempts that get no further; it doubles" => restart.backoff = reader.duration(node);
    "args": Named(&Words), "Further arguments for every attempt but the first"
        => restart.arguments.extend(command::arguments(reader, node));
    "node_timeout": Text, "How long a node may be silent before it is lost (5m; 15s with spares or an elastic size)"
        => restart.node_timeout = reader.parsed(node, positive_duration);
    "hang_timeout": Text, "An attempt without progress for this long is ended"
        => restart.hang_timeout = reader.parsed(node, positive_duration);
    "start_timeout": Text, "The allowance until the first progress" => restart.start_timeout = reader.parsed(node, positive_duration);
    "warn_after": Text, "Without hang_timeout, a silence this long is reported"
        => restart.warn_after = reader.parsed(node, positive_duration);
    "progress_pattern": Text, "A regular expression: only output that matches is progress"
        => restart.progress_pattern = reader.parsed(node, pattern);
    "progress_file": Text, "A file or directory whose change is progress" => restart.progress_file = reader.some_text(node).as_deref().map(rankrun_text::to_path);
    "bad_losses": Text, "This many NaN or infinite losses in a row end the attempt"
        => restart.bad_losses = reader.count(node).filter(|count| *count > 0);
    "stacks": SWITCH, "Whether Python ranks can give their stacks without ptrace" => set(&mut restart.stacks, reader.switch(node));
    "breakpoint_timeout": Text, "How long a rank waits at breakpoint() for `rankrun attach` (1h)"
        => restart.breakpoint_timeout = reader.parsed(node, positive_duration);
    "hold": Text, "How long a job that has failed for good waits for `rankrun restart`" => restart.hold = reader.duration(node);
    "with": Words, "The roles that restart whenever this one does" => restart.with = reader.names(node);
};

pub const SIGNALS: Shape = Suggest(&["USR1", "USR2", "TERM", "INT"]);

pub const DEADLINE: Section<Deadline> = keys! { |reader, node, deadline|
    "margin": Text, "How long before the time limit the ranks are signalled"
        => set(&mut deadline.margin, reader.parsed(node, positive_duration));
    "signal": SIGNALS, "The signal that asks for a checkpoint (USR1; none in a job with `checkpoints`)"
        => deadline.signal = reader.parsed(node, catchable_signal);
    "requeue": SWITCH, "Have Slurm run the job again, to continue the same run" => set(&mut deadline.requeue, reader.switch(node));
    "max_requeues": Text, "How often at most" => set(&mut deadline.max_requeues, reader.count(node));
    "limit": Text, "A time limit of the job's own" => deadline.limit = reader.parsed(node, positive_duration);
};

pub const NOTIFY: Section<JobSpec> = keys! { |reader, node, job|
    "webhook": Text, "An address that is told of restarts and of the end" => job.webhook = reader.parsed(node, webhook_url);
};

pub fn pattern(text: &str) -> Result<String, ParseError> {
    regex::bytes::Regex::new(text)
        .map(|_| text.into())
        .map_err(|error| {
            let error = error.to_string();
            ParseError::Malformed(format!(
                "this is not a regular expression ({})",
                error.lines().last().unwrap_or_default()
            ))
        })
}

pub fn catchable_signal(name: &str) -> Result<Signal, ParseError> {
    match name.parse()? {
        signal @ (Signal::KILL | Signal::STOP) => Err(ParseError::Unsupported(format!(
            "no program can save a checkpoint on {signal}; use USR1 or TERM"
        ))),
        signal => Ok(signal),
    }
}
