//! Job files, from text to a job or to messages.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use rankrun_config::file::{self, Request};
use rankrun_model::Environment;
use rankrun_model::spec::{JobDraft, NodeCount, SettingSource, Template};

/// A folder of files, and what the command line adds to its `job.yaml`.
#[derive(Default)]
struct Case {
    files: Vec<(&'static str, Vec<u8>)>,
    env: Environment,
    settings: Environment,
    sets: Vec<String>,
}

fn case(job: impl AsRef<[u8]>) -> Case {
    Case::default().file("job.yaml", job)
}

impl Case {
    fn file(mut self, name: &'static str, text: impl AsRef<[u8]>) -> Self {
        self.files.push((name, text.as_ref().into()));
        self
    }

    fn env(mut self, name: &str, value: &str) -> Self {
        self.env.insert(name.into(), value.into());
        self
    }

    fn given(mut self, name: &str, value: &str) -> Self {
        self.settings.insert(name.into(), value.into());
        self
    }

    fn set(mut self, assignment: &str) -> Self {
        self.sets.push(assignment.into());
        self
    }

    fn load(&self) -> Result<JobDraft, String> {
        let folder = tempfile::tempdir().unwrap();
        for (name, text) in &self.files {
            std::fs::write(folder.path().join(name), text).unwrap();
        }
        let request = Request {
            env: &self.env,
            cwd: folder.path(),
            settings: &self.settings,
            sets: &self.sets,
            elsewhere: false,
            files: &Default::default(),
        };
        file::load("job.yaml".as_ref(), &request).map_err(|problems| problems.to_string())
    }

    fn words(&self) -> Vec<String> {
        let job = self.load().unwrap_or_else(|why| panic!("{why}"));
        let arguments = job.group.arguments.iter().flat_map(|argument| &argument.0);
        let show = |word: &Template| word.render(|field| format!("<{field}>"));
        job.group
            .command
            .words
            .iter()
            .chain(arguments)
            .map(show)
            .collect()
    }

    #[track_caller]
    fn refuses(&self, parts: &[&str]) {
        let message = self.load().expect_err("the file was accepted");
        for part in parts {
            assert!(message.contains(part), "{part:?} is not in:\n{message}");
        }
    }
}

#[test]
fn values_stay_as_typed() {
    let typed = "3e-4 1.10 007 no 48:00:00 ^openib 0x1F 1_000 .5 True null ~";
    let list = typed.replace(' ', ", ");
    assert_eq!(
        case(format!("command: [x, {list}]")).words()[1..].join(" "),
        typed
    );
}

#[test]
fn args_have_their_rules() {
    let job = case(
        "command: x\nvars: {NONE: ''}\nargs:\n  --on: true\n  --off: false\n  --text: 'true'\n  \
         --many: [1, {split: \"a 'b c'\"}]\n  --empty: ''\n  a.b=: 1.0\n  a.c=: ${NONE}\n  a.d=: true",
    );
    let words = [
        "x", "--on", "--text", "true", "--many", "1", "a", "b c", "--empty", "", "a.b=1.0",
    ];
    assert_eq!(job.words(), [&words[..], &["a.d=true"]].concat());
}

#[test]
fn only_the_files_own_text_is_syntax() {
    let job = case(
        "vars: {OUT: 'o/{rank}'}\ncommand: x ${X} ${OUT} $$ $HOME {{rank}} {other} '${Y:-${Z:-a b}}'",
    );
    let outside = "{rank} ${X} $(id)\n'";
    let words = [
        "x", outside, "o/<rank>", "$", "$HOME", "{rank}", "{other}", "a b",
    ];
    assert_eq!(job.env("X", outside).words(), words);
}

#[test]
fn settings_have_an_order() {
    let job = case(
        "vars:\n  A: file\n  B: file\n  C: file\n  D: {value: file, from_env: false}\n  E: ${B}/e\n  \
         F: file\n  G: ${G:-own}\ncommand: x ${A} ${B} ${C} ${D} ${E} ${F} ${G}",
    );
    let job = job
        .env("B", "env")
        .env("C", "env")
        .env("D", "env")
        .env("F", "");
    let job = job.given("C", "word");
    assert_eq!(
        job.words()[1..],
        ["file", "env", "word", "file", "env/e", "", "own"]
    );
    assert_eq!(
        job.load().unwrap().group.settings[2].source,
        SettingSource::CommandLine
    );
}

#[test]
fn faults_of_settings_are_named() {
    case("vars:\n  A: {required: true, help: the data}\n  B: {required: true}\ncommand: x ${B}")
        .env("B", "")
        .refuses(&["job.yaml:2:3: no value for 2 required settings: A (the data), B;"]);
    case("vars:\n  A: ${B}\n  B: ${A}\ncommand: x").refuses(&["cycle: A -> B -> A"]);
    case("vars: {SIZE: 1}\ncommand: x ${SIZ}").refuses(&["did you mean SIZE?"]);
    case("command: x ${SLURM_JOB_ID}").refuses(&["use {job_id}"]);
    case("command: x ${A:?name the data}").refuses(&["A: name the data"]);
    case("command: x ${oc.env:A}").refuses(&["$${oc.env:A}"]);
    case("vars: {A: {value: c, choices: [a, b]}}\ncommand: x").refuses(&["one of"]);
}

#[test]
fn overlays_merge_replace_add_and_delete() {
    let site = "vars: {A: {required: true}}\nnodes: 2\npresets: [debug]\nhooks: {before: one}\n\
                slurm: {partition: gpu, qos: low, exclusive: true}\nargs: {--a: 1, --b: 2}";
    let job = case(
        "extends: site.yaml\nvars: {A: a, N: 1}\ncommand: x\npresets: [offline]\nhooks: {before: two}\n\
         slurm: {qos: null, time: 48:00:00, exclude: ''}\nargs: {--a: 3}\nwhen:\n\
         - {if: '${N} > 1', vars: {BIG: 1}, nodes: '${N}'}\n- {if: '${BIG:-}', args: {--b: null}}\n\
         - {unless: '${BIG:-FALSE}', args: {--small: true}}",
    );
    let job = job.file("site.yaml", site);
    assert_eq!(job.words(), ["x", "--a", "3", "--b", "2", "--small"]);
    let job = job
        .given("N", "10")
        .set("args.x.y==1")
        .set("slurm.partition=big");
    assert_eq!(job.words(), ["x", "--a", "3", "x.y=1"]);
    let loaded = job.load().unwrap();
    assert_eq!(loaded.group.nodes, NodeCount::exactly(10));
    assert_eq!(loaded.group.presets, ["offline"]);
    let hooks: Vec<_> = loaded
        .group
        .hooks
        .before
        .iter()
        .map(|hook| &hook.run)
        .collect();
    assert_eq!(hooks, ["one", "two"]);
    let options: Vec<_> = loaded.job.slurm.iter().map(ToString::to_string).collect();
    assert_eq!(
        options,
        ["--partition=big", "--exclusive", "--time=48:00:00"]
    );
    job.given("A", "").refuses(&["required"]);
}

#[test]
fn a_guard_refuses_a_combination() {
    let job =
        || case("command: x\nwhen: [{if: ['${GDS:-}', '${N} > 1'], error: 'one GPU, not ${N}'}]");
    job()
        .given("GDS", "1")
        .given("N", "4")
        .refuses(&["one GPU, not 4"]);
    assert!(job().given("GDS", "1").given("N", "1").load().is_ok());
    assert!(job().given("GDS", "1 == 2").given("N", "2").load().is_err());
}

#[test]
fn anchors_and_merge_keys_work() {
    let job = case("x-base: &base {--a: 1, --b: 2}\ncommand: x\nargs: {<<: *base, --b: 3}");
    assert_eq!(job.words(), ["x", "--a", "1", "--b", "3"]);
}

#[test]
fn all_faults_come_in_one_pass() {
    case(
        "comand: [x]\nnodes: many\nrestart: {mx: 1}\nenv:\n  A: {rank}\n  A: 1\npresets: [debgu]\n\
         when: [{if: '${OFF:-}', nnodes: 2}]\ndirs: {create: ['{rank}']}",
    )
    .refuses(&[
        "job.yaml:1:1: unknown key `comand`; did you mean command?",
        "job.yaml:2:8: \"many\" is not a node count",
        "    nodes: many\n           ^",
        "job.yaml:3:11: unknown key `restart.mx`; did you mean max?",
        "job.yaml:5:6: YAML takes this for a map; quote it: \"{rank}\"",
        "job.yaml:6:3: A is already given on line 5",
        "did you mean debug?",
        "unknown key `nnodes`; did you mean nodes?",
        "{rank} has no value yet",
    ]);
    case("command: [x, ${A}]").refuses(&["job.yaml:1:", "put the value in quotes"]);
    case("command: x | tee log").refuses(&["no shell runs it"]);
    case("command: x\nextends: job.yaml").refuses(&["extends itself"]);
    case("").refuses(&["no command"]);
}

#[test]
fn cleaning_refuses_an_empty_variable() {
    let job = case(
        "vars: {NAME: '', OUT: '/scratch/${NAME}'}\ncommand: x\ndirs: {clean: ['${OUT}/ckpt']}",
    );
    job.refuses(&["refusing to clean \"/scratch//ckpt\": NAME is empty"]);
    assert!(job.given("NAME", "run").load().is_ok());
}

#[test]
fn limits_refuse_what_would_blow_up() {
    let step = |n: usize| format!("x-{n}: &a{n} [*a{0}, *a{0}, *a{0}, *a{0}]\n", n - 1);
    let aliases: String = (1..30).map(step).collect();
    case(format!("x-0: &a0 x\n{aliases}")).refuses(&["limit of 20000 values"]);
    let step = |n: usize| format!("  A{n}: ${{A{0}}}${{A{0}}}\n", n - 1);
    let settings: String = (1..60).map(step).collect();
    case(format!("command: x\nvars:\n  A0: x\n{settings}")).refuses(&["limit of 128 KiB"]);
    case(format!("command: {}", "[".repeat(100_000))).refuses(&["limit of 32 levels"]);
    case(format!(
        "command: {}{}",
        "${A:-".repeat(999),
        "}".repeat(999)
    ))
    .refuses(&["32 levels"]);
    case("#".repeat(2 << 20)).refuses(&["limit of 1 MiB"]);
}

#[test]
fn files_read_alike_however_they_were_saved() {
    let clean = "# note\n\ncommand:\n  - x\n  - |\n    a\n    b\n";
    let utf16: Vec<u8> = format!("\u{feff}{clean}")
        .encode_utf16()
        .flat_map(u16::to_le_bytes)
        .collect();
    let windows = format!("\u{feff}{}", clean.replace('\n', "\r\n")).into_bytes();
    for saved in [
        utf16,
        windows,
        [b"# caf\xe9\n---\n", clean.as_bytes()].concat(),
    ] {
        assert_eq!(case(saved).words(), ["x", "a\nb\n"]);
    }
    case(b"command: caf\xe9").refuses(&["not UTF-8"]);
}

#[test]
fn an_env_file_feeds_settings() {
    let dotenv = "# mine\nexport A=a b # note\r\nB='$(x)\n#y'\nC=\"1\\n\\\"\"\n";
    let job = case("env_file: .env\nvars: {A: {required: true}}\ncommand: x ${A} ${B} ${C}");
    assert_eq!(
        job.file(".env", dotenv).words(),
        ["x", "a b", "$(x)\n#y", "1\n\""]
    );
    let job = case("env_file: .env\ncommand: x").file(".env", "\nhf_0123456789");
    job.refuses(&[".env:2:1: this line is not NAME=value"]);
    assert!(!job.load().unwrap_err().contains("hf_0"));
}

#[test]
fn a_sealed_job_holds_no_secret_and_comes_back_whole() {
    let job = case(
        "vars: {PIN_SECRET: s3cr}\nenv: {DB_PASSWORD: s3cr3, URL: 'https://me:s3cr@host'}\n\
         env_file: .env\ncommand: x --t=${HF_TOKEN} --api-key s3cr\nargs: {wandb.api_key=: s3cr4}\n\
         hooks: {once: 'login ${HF_TOKEN}'}",
    );
    let job = job
        .file(".env", "WANDB_API_KEY=s3cr5")
        .env("HF_TOKEN", "hf_s3cr_0123");
    let loaded = job.load().unwrap();
    let spec = loaded.finish();
    let (sealed, mut secrets) = rankrun_rundir::stored::StoredJob::new(
        &spec.as_draft(spec.groups.first()),
        &Default::default(),
        &spec.masker(&job.env),
    );
    assert!(!serde_json::to_string(&sealed).unwrap().contains("s3cr"));
    assert_eq!(
        sealed
            .clone()
            .with_secrets(&secrets)
            .unwrap()
            .load()
            .0
            .finish(),
        spec
    );
    secrets.remove("HF_TOKEN");
    assert!(
        sealed
            .with_secrets(&secrets)
            .unwrap_err()
            .to_string()
            .contains("set HF_TOKEN")
    );
}

#[test]
fn errors_show_no_secret() {
    let job = case("command: x\nnodes: ${HF_TOKEN}\nenv: {API_KEY: [hunter2]}");
    let message = job.env("HF_TOKEN", "hf_0123456789").load().unwrap_err();
    assert!(
        !message.contains("hf_0") && !message.contains("hunter2"),
        "{message}"
    );
}

fn fragments() -> impl Strategy<Value = String> {
    let pieces = "command:|env:|when:|vars:|setup:|hooks:|args:|MODEL_ARGS:|launcher:|if|A|é|: |- |\n|\n  | \
                  |[|]|{|}|,|${|$|:-|'|\"|&a |*a|<<|{rank}|split| == |null|\\|#|---";
    let piece = proptest::sample::select(pieces.split('|').collect::<Vec<_>>());
    proptest::collection::vec(piece, 0..24).prop_map(|pieces| pieces.concat())
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn any_text_is_a_job_or_a_located_message(text in fragments()) {
        let quoted = serde_json::to_string(&text).unwrap();
        let inside = format!("command: {quoted}\nwhen: [{{if: {quoted}}}]\nenv_file: e");
        let config = format!("MODEL_ARGS: {{--a: {quoted}}}\nBEFORE_SCRIPT: x");
        for file in [&text, &inside, &config] {
            if let Err(message) = case(file).file("e", &text).set(&text).load() {
                prop_assert!(["job.yaml", "--set", "/e:"].iter().any(|place| message.contains(place)));
            }
        }
    }

    #[test]
    fn any_setting_arrives_as_one_unchanged_word(value in "[^\0]*") {
        let job = case("vars: {B: '${A}'}\ncommand: x ${A} ${B}").given("A", &value);
        prop_assert_eq!(job.words(), ["x", &value, &value]);
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(5), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn a_setting_and_the_last_words_survive_any_flags_between(
        between in prop::collection::vec("--(exclusive|time|set|nnodes|x=|follow)|-[trm]|[0-9]|a=b", 0..5),
        last in prop::collection::vec("(--)?.{0,4}", 0..3),
        submitting: bool,
    ) {
        let words = [vec!["job.yaml".into(), "K=v".into()], between, vec!["--".into()], last.clone()].concat();
        if let Ok(flags) = rankrun_config::torchrun::Flags::parse_around_file(&words, &Environment::new(), submitting) {
            prop_assert_eq!(&flags.command[..2], &words[..2]);
            prop_assert_eq!(flags.trailing, last);
        }
    }
}

#[test]
fn the_key_reference_and_the_schema_are_the_generated_ones() {
    let schema = serde_json::to_string_pretty(&file::schema()).unwrap() + "\n";
    for (name, generated) in [
        ("job-keys.md", file::reference()),
        ("job.schema.json", schema),
    ] {
        let page = format!("{}/../../docs/{name}", env!("CARGO_MANIFEST_DIR"));
        if std::env::var_os("UPDATE_DOCS").is_some() {
            std::fs::write(&page, &generated).unwrap();
        }
        let shipped = std::fs::read_to_string(page).unwrap();
        assert!(
            shipped == generated,
            "run: UPDATE_DOCS=1 cargo test -p rankrun-config"
        );
    }
}
