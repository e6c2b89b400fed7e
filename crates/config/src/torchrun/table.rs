//! The flags of a launch, as data: parsing, `--help` and completions all read this.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    /// torchrun's, also read from `PET_<NAME>`.
    TorchrunWithVariable,
    Torchrun,
    Rankrun,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Flag {
    pub name: &'static str,
    pub short: Option<char>,
    /// What `--help` calls its value; `None` for a switch.
    pub value: Option<&'static str>,
    pub source: Source,
    pub heading: &'static str,
    pub help: &'static str,
}

impl Flag {
    pub fn variable(&self) -> Option<String> {
        let name = || format!("PET_{}", self.name.replace('-', "_").to_ascii_uppercase());
        (self.source == Source::TorchrunWithVariable).then(name)
    }
}

use Source::{Rankrun as OURS, Torchrun as THEIRS, TorchrunWithVariable as PET};

macro_rules! flags {
    ($($heading:literal { $($source:ident $name:literal $(, $short:literal)? $(= $value:literal)? => $help:literal)* })*) => {
        &[$($(Flag {
            name: $name,
            short: flags!(@option $($short)?),
            value: flags!(@option $($value)?),
            source: $source,
            heading: $heading,
            help: $help,
        },)*)*]
    };
    (@option) => { None };
    (@option $given:literal) => { Some($given) };
}

pub const FLAGS: &[Flag] = flags! {
    "Program" {
        PET "module", 'm' => "Run SCRIPT as `python -m` does"
        PET "no-python" => "Run SCRIPT as an executable"
        PET "run-path" => "Run SCRIPT through runpy.run_path"
        PET "start-method" = "METHOD" => "With --run-path, only spawn; no meaning otherwise"
        OURS "preload" = "MODULES" => "Import these once on each node and fork the ranks: torch,transformers or auto"
        OURS "launcher" = "NAME" => "The conventions by which ranks start [default: torch]"
    }
    "Ranks" {
        PET "nproc-per-node" = "N" => "Ranks on each node: a number, gpu, cpu or auto [default: 1]"
        PET "role" = "NAME" => "The value of ROLE_NAME [default: default]"
        PET "virtual-local-rank" => "Give each rank LOCAL_RANK=0 and one visible GPU"
        THEIRS "numa-binding" = "MODE" => "Bind ranks near their GPUs: node, socket, exclusive or core-complex"
        OURS "sysroot" = "DIR" => "Read the hardware from a captured tree that holds sys and proc"
        OURS "topo-file" = "XML" => "Read the hardware from an NCCL topology file"
        OURS "host-facts" = "FILE" => "Read the hardware from the output of `rankrun topo --json`"
    }
    "Nodes" {
        PET "nnodes" = "N" => "A number, MIN:MAX, or all of the allocation [default: 1, or all hosts]"
        OURS "hosts" = "LIST" => "Start on these hosts over ssh: a,b or gpu[01-16], with :SLOTS if needed"
        OURS "hostfile" = "FILE" => "Start on the hosts of an Open MPI, DeepSpeed or MPICH hostfile"
        OURS "interface" = "NAME" => "Take the main address from this network interface"
        PET "standalone" => "One node, a free port and a random run id"
        PET "node-rank" = "N" => "This node's rank, where each node is started by hand"
        PET "master-addr" = "HOST" => "The address of node 0"
        PET "master-port" = "PORT" => "The port on node 0 [default: a free one, or 29500 with --node-rank]"
        PET "local-addr" = "HOST" => "This node's address, as the others reach it"
        PET "rdzv-backend" = "NAME" => "static or c10d [default: static]"
        PET "rdzv-endpoint" = "HOST[:PORT]" => "Where the nodes meet"
        PET "rdzv-id" = "ID" => "The job's name at the endpoint"
        PET "rdzv-conf" = "K=V,..." => "Timeouts in seconds: join_timeout, last_call_timeout and others"
    }
    "Supervision" {
        PET "max-restarts" = "N" => "Restart all ranks this often after a failure [default: 0]"
        OURS "hang-timeout" = "DURATION" => "End an attempt that makes no progress for this long, such as 10m"
        OURS "hold" = "DURATION" => "After a failure, keep the nodes for this long and wait for `rankrun restart`"
        OURS "spares" = "N" => "Keep this many further nodes ready to take the place of bad ones"
        PET "shutdown-timeout" = "SECONDS" => "The grace period from the signal to the kill [default: 30]"
        PET "signals-to-handle" = "LIST" => "Signals that end the job, beside TERM, INT, HUP and QUIT"
        PET "monitor-interval" = "SECONDS" => "Always met: exits are noticed at once"
        PET "exit-barrier-timeout" = "SECONDS" => "Always met: launchers wait for the last rank"
    }
    "Output" {
        OURS "run-dir" = "DIR" => "Record the run here [default: a new directory under $RANKRUN_RUNS]"
        PET "log-dir" = "DIR" => "The root of torchrun's layout of log and error files"
        PET "redirects", 'r' = "MAP" => "Streams for files, not the console: 1 stdout, 2 stderr, 3 both, or 0:1,1:3"
        PET "tee", 't' = "MAP" => "Streams for files and, with a prefix, the console"
        PET "log-line-prefix-template" = "TEXT" => "The prefix of --tee, from ${role_name} ${local_rank} ${rank} ${hostname}"
        PET "local-ranks-filter" = "LIST" => "Show only these local ranks on the console"
        PET "duplicate-stdout-filters" = "LIST" => "Copy --tee lines that hold one of these to filtered_stdout.log"
        PET "duplicate-stderr-filters" = "LIST" => "The same for filtered_stderr.log"
        PET "event-log-handler" = "NAME" => "null, or console to print events on stderr"
        THEIRS "logs-specs" = "NAME" => "Only default"
    }
    "Options" {
        OURS "set" = "KEY=VALUE" => "Set any key of a job file, such as restart.max=3; it may be repeated"
        OURS "detach" => "Print the run's id and return; the job outlives the terminal"
        OURS "id-file" = "FILE" => "Write the id of the run or the sweep to this file, before it starts"
        OURS "sweep" = "KEY=A,B" => "One run for each value of this setting; repeat it for all combinations"
        OURS "sweep-limit" = "N" => "With `submit`, the most runs of a sweep that run at once"
        OURS "rerun" => "Also repeat the runs of a sweep that have succeeded before"
        OURS "after" = "RUN" => "Start only when this run or sweep has succeeded; it may be repeated"
        OURS "scheduler" = "NAME" => "slurm or kubernetes, for a job that has keys for both"
        OURS "dry-run" => "With `submit`, print the batch script or the manifests, and submit nothing"
        OURS "follow" => "With `submit`, show the job's output until it ends"
        OURS "json" => "With `plan`, `check` and `submit`, print JSON"
        OURS "verbose" => "Print a debug log, and keep it in the run directory"
        THEIRS "print-completion" = "SHELL" => "Print completions for bash, zsh, tcsh or fish"
        THEIRS "help", 'h' => "Print this help"
        OURS "version", 'V' => "Print the version"
    }
};
