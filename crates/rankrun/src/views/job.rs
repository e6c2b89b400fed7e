//! What the banner and the closing summary say of a job file.

use rankrun_model::spec::{GroupSpec, SettingSource, SlurmOption};
use rankrun_model::{NodeFacts, RunInfo, Summary};
use rankrun_plan::{LaunchMode, Scope};
use rankrun_scheduler::Launch;
use rankrun_text as text;

/// `width` is that of the labels.
fn lines(width: usize, rows: impl IntoIterator<Item = (&'static str, Option<String>)>) -> String {
    let line = |(label, value): (&str, Option<String>)| {
        let value = value
            .filter(|value| !value.is_empty())?
            .replace('\n', "\\n");
        Some(format!("\n  {:<width$}{value}", format!("{label}:")))
    };
    rows.into_iter().filter_map(line).collect()
}

/// The name, and under a scheduler the id and the nodes.
fn identity(launch: &Launch) -> String {
    let mut seen = std::collections::HashSet::new();
    let names = launch
        .modes
        .iter()
        .flat_map(LaunchMode::nodes)
        .map(|host| &host.name)
        .filter(|name| seen.insert(*name));
    let (mut words, scheduled) = (launch.job.name.clone(), launch.allocation.job());
    words.extend(
        scheduled
            .iter()
            .map(|job| format!(", {} job {}", job.scheduler, job.id)),
    );
    let nodes = match launch.modes[0] {
        LaunchMode::Local => scheduled.map(|_| rankrun_sys::process::host_name()),
        LaunchMode::Join(_) => launch.allocation.node_list(),
        _ => Some(text::listed(&Vec::from_iter(names))),
    };
    words.extend(nodes.map(|nodes| format!(" on {nodes}")));
    words.extend(
        SlurmOption::value_in(&launch.job.slurm, "exclude")
            .map(|nodes| format!(", without {nodes}")),
    );
    words
}

/// Of a job with roles, what they have in common.
fn described(launch: &Launch) -> Option<GroupSpec> {
    let first = launch
        .job
        .groups
        .first()
        .filter(|group| group.behaviour.is_described)?;
    let common = |common: &GroupSpec| GroupSpec {
        workdir: first.workdir.clone(),
        settings: common.settings.clone(),
        dirs: common.dirs.clone(),
        ..GroupSpec::default()
    };
    Some(
        launch
            .job
            .written
            .first()
            .map_or_else(|| first.clone(), common),
    )
}

fn code(group: &GroupSpec, state: &rankrun_model::RunState) -> String {
    let taken = state.snapshot.as_ref();
    let copy = taken.map(|taken| {
        let commit = taken
            .commit
            .as_ref()
            .map(|commit| format!(" at {commit:.12}"))
            .unwrap_or_default();
        format!(
            ", a copy of {}{commit}{}",
            group.workdir.display(),
            if taken.modified { " with changes" } else { "" }
        )
    });
    format!(
        "{}{}",
        state.start_dir(group).display(),
        copy.unwrap_or_default()
    )
}

/// Lines to follow the first one.
pub fn opening(launch: &Launch) -> String {
    let roles = if launch.job.has_roles() {
        super::roles::layout(launch, true)
    } else {
        String::new()
    };
    let roles = roles.lines().map(|line| format!("\n  {line}"));
    described(launch)
        .map(|group| opening_of(launch, &group))
        .into_iter()
        .chain(roles)
        .collect()
}

fn opening_of(launch: &Launch, group: &GroupSpec) -> String {
    let masker = launch.job.masker(&launch.env);
    let overridden = |source: SettingSource, how: &str| {
        let settings = group
            .settings
            .iter()
            .filter(|setting| setting.source == source);
        let shown = settings.map(|setting| {
            format!(
                "{}={}",
                setting.name,
                text::shell_word(&masker.variable(&setting.name, &setting.value.to_string()))
            )
        });
        Some(shown.collect::<Vec<_>>().join(" "))
            .filter(|all| !all.is_empty())
            .map(|all| format!("{all} ({how})"))
    };
    let words = group
        .command
        .words
        .iter()
        .chain(group.arguments.iter().flat_map(|argument| &argument.0));
    let words = masker.arguments(&words.map(ToString::to_string).collect::<Vec<_>>());
    const MOST_WORDS: usize = 40;
    let rest = words
        .len()
        .checked_sub(MOST_WORDS + 1)
        .map(|more| format!(" and {} more words", more + 1));
    let rows = [
        ("job", Some(identity(launch))),
        ("workdir", Some(code(group, &launch.state))),
        (
            "image",
            group
                .container
                .as_ref()
                .map(|container| masker.text(&container.image)),
        ),
        (
            "command",
            Some(
                text::shell_line(&words[..words.len().min(MOST_WORDS)]) + &rest.unwrap_or_default(),
            ),
        ),
        (
            "caches",
            group.caches.as_ref().map(|caches| caches.root.to_string()),
        ),
        ("network", group.network.interface.clone()),
        ("presets", Some(group.presets.join(", "))),
        (
            "settings",
            overridden(SettingSource::Environment, "from the environment"),
        ),
        (
            "settings",
            overridden(SettingSource::CommandLine, "from the command line"),
        ),
    ];
    lines(10, rows)
}

/// Lines to follow the outcome: where things are.
pub fn locations(launch: &Launch, run: &RunInfo, summary: &Summary) -> String {
    described(launch)
        .map(|group| locations_of(launch, &group, run, summary))
        .unwrap_or_default()
}

fn locations_of(launch: &Launch, group: &GroupSpec, run: &RunInfo, summary: &Summary) -> String {
    let facts = NodeFacts {
        host: "{host}".into(),
        cwd: launch.state.start_dir(group).into(),
        run_state: launch.state.clone(),
        env: launch.env.clone(),
        ..NodeFacts::default()
    };
    let scope = Scope {
        group,
        run,
        facts: &facts,
        position: None,
    };
    let is_known = |path: &&rankrun_model::spec::Template| {
        path.fields().all(|field| scope.value(field).is_some())
    };
    let folders: Vec<_> = group
        .dirs
        .create
        .iter()
        .filter(is_known)
        .map(|path| scope.path(path).display().to_string())
        .collect();
    let folders = launch.job.masker(&launch.env).text(&folders.join(", "));
    // The lines about a cause name the run already.
    let record = summary
        .cause
        .is_none()
        .then(|| run.dir.display().to_string());
    lines(
        7,
        [
            ("job", Some(identity(launch))),
            ("run", record),
            ("dirs", Some(folders)),
        ],
    )
}
