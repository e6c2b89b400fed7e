//! Runs a job of two groups on this machine, and restarts one of them.
//!
//! No front end makes such a job yet, so this program is its own launcher. rankrun starts its agents
//! from its own binary, which is why the test has no harness.

use rankrun_config::torchrun::Flags;
use rankrun_model::spec::{GroupSpec, JobSpec};
use rankrun_sys::process;
use std::fs;
use std::path::Path;
use std::process::{Command, ExitCode};
use std::time::{Duration, Instant};

/// Each group has a daemon from its set-up, and each rank one that has left its session.
const JOB: &str = r#"
procs_per_node: 2
checks: false
hooks:
  once: sleep 600 & echo $! > "$GROUP.daemon"
command: [sh, rank.sh, "{attempt}"]
vars: {GROUP: {required: true}}
"#;

const RANK: &str = r#"
name=$GROUP.$1.$RANK
(setsid sleep 600 & echo $! > "$name.child")
echo $$ > "$name.tmp" && mv "$name.tmp" "$name.rank"
until [ -e finish ]; do sleep 0.05; done
"#;

fn launch() -> anyhow::Result<ExitCode> {
    let env = process::environment();
    let load = |name: &str| -> anyhow::Result<JobSpec> {
        let words = ["job.yaml", &format!("GROUP={name}"), "--run-dir=run"].map(String::from);
        let flags = Flags::parse_around_file(&words, &env, false)?;
        let mut job = rankrun::load::JobLoader::new(&flags, &env, false)?
            .job(&Default::default())?
            .0
            .finish();
        job.groups = job
            .groups
            .into_iter()
            .map(|group| GroupSpec {
                name: name.into(),
                ..group
            })
            .collect();
        Ok(job)
    };
    let mut job = load("server")?;
    job.groups.extend(load("trainer")?.groups);
    match rankrun::run::run(job, Default::default(), env.clone(), rankrun::VIEW)? {}
}

fn wait_until(what: &str, condition: impl Fn() -> bool) {
    let began = Instant::now();
    while !condition() {
        assert!(
            began.elapsed() < Duration::from_secs(60),
            "gave up waiting for {what}"
        );
        std::thread::sleep(Duration::from_millis(10));
    }
}

/// Whether the process that a file names is alive, and no zombie.
fn lives(folder: &Path, name: &str) -> bool {
    let pid = fs::read_to_string(folder.join(name))
        .ok()
        .and_then(|pid| pid.trim().parse().ok());
    pid.and_then(process::stat)
        .is_some_and(|stat| stat.state != 'Z')
}

fn one_group_restarts_while_the_other_and_its_daemons_run_on() {
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path();
    fs::write(folder.join("job.yaml"), JOB).unwrap();
    fs::write(folder.join("rank.sh"), RANK).unwrap();
    let rankrun = |words: &[&str]| {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command
            .args(words)
            .current_dir(folder)
            .env("RANKRUN_RUNS", folder.join("runs"));
        command
    };
    let processes = |attempt: &str| {
        ["0.rank", "1.rank", "0.child", "1.child"].map(|name| format!("{attempt}.{name}"))
    };
    let all_live = |attempt: &str| processes(attempt).iter().all(|name| lives(folder, name));
    let none_lives = |attempt: &str| !processes(attempt).iter().any(|name| lives(folder, name));

    let mut launcher = rankrun(&["launch-two-groups"]).spawn().unwrap();
    wait_until("both groups", || {
        all_live("server.0") && all_live("trainer.0")
    });
    assert!(
        rankrun(&["restart", "run/groups/trainer"])
            .status()
            .unwrap()
            .success()
    );
    wait_until("the restart", || all_live("trainer.1"));
    assert!(none_lives("trainer.0") && all_live("server.0"));
    assert!(lives(folder, "server.daemon") && lives(folder, "trainer.daemon"));

    fs::write(folder.join("finish"), "").unwrap();
    assert!(launcher.wait().unwrap().success());
    assert!(none_lives("server.0") && none_lives("trainer.1"));
    assert!(!lives(folder, "server.daemon") && !lives(folder, "trainer.daemon"));
    for (group, attempts) in [("server", 1), ("trainer", 2)] {
        let summary = rankrun_rundir::RunDir::at(folder.join("run/groups").join(group)).summary();
        assert_eq!(summary.unwrap().unwrap().attempts, attempts);
    }
}

fn main() -> ExitCode {
    match std::env::args().nth(1).as_deref() {
        Some("launch-two-groups") => launch().unwrap(),
        Some("agent" | "restart") => rankrun::cli::main(),
        _ => {
            one_group_restarts_while_the_other_and_its_daemons_run_on();
            println!("test one_group_restarts_while_the_other_and_its_daemons_run_on ... ok");
            ExitCode::SUCCESS
        }
    }
}
