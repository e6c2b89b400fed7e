use crate::contents::Contents;
use crate::formats::{Integrity, integrity};
use crate::{Directory, Watch};
use proptest::prelude::*;
use rankrun_model::spec::Checkpoints;
use rankrun_model::{CheckpointHistory, SaveReport};
use std::fs;
use std::io::{Cursor, Write};
use std::time::{Duration, UNIX_EPOCH};

fn archive(pickle: &[u8]) -> Vec<u8> {
    let mut archive = zip::ZipWriter::new(Cursor::new(Vec::new()));
    archive
        .start_file("a/data.pkl", zip::write::SimpleFileOptions::default())
        .unwrap();
    archive.write_all(pickle).unwrap();
    archive.finish().unwrap().into_inner()
}

fn whole(name: &str) -> Vec<u8> {
    match name.rsplit('.').next().unwrap() {
        "json" => br#"{"loss": NaN, "log": [{}, {}]}"#.into(),
        "safetensors" => {
            let header = br#"{"__metadata__":{"format":"pt"},"a":{"data_offsets":[0,4]}}"#;
            [&(header.len() as u64).to_le_bytes()[..], header, b"1234"].concat()
        }
        _ if name.ends_with("training_args.bin") => archive(b"X\r\0\0\0num_processesq\xafK\x02"),
        _ => archive(b"."),
    }
}

/// Each write is one second after the one before.
struct Fixture {
    directory: Directory,
    clock: u64,
    _root: tempfile::TempDir,
}

impl Fixture {
    fn new(pattern: &str) -> Self {
        let root = tempfile::tempdir().unwrap();
        let spec = Checkpoints {
            pattern: Some(pattern.into()),
            ..Checkpoints::default()
        };
        let directory = Directory {
            path: root.path().into(),
            spec,
            command: Box::new(|_| unreachable!()),
        };
        // In the future, so that no file looks as if it had been renamed after its last write.
        Self {
            directory,
            clock: 1 << 32,
            _root: root,
        }
    }

    /// `NAME=TEXT` gives the content, and a bare name is a whole file of its kind.
    fn write(&mut self, file: &str) {
        let (name, content) = file
            .split_once('=')
            .map_or((file, whole(file)), |(name, text)| (name, text.into()));
        let path = self.directory.path.join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, content).unwrap();
        self.clock += 1;
        fs::File::open(path)
            .unwrap()
            .set_modified(UNIX_EPOCH + Duration::from_secs(self.clock))
            .unwrap();
    }

    fn choose(&self, history: &CheckpointHistory) -> Option<String> {
        self.directory
            .choose(history, &mut drop)
            .unwrap()
            .chosen
            .map(|chosen| chosen.name)
    }

    fn chosen(&self) -> Option<String> {
        self.choose(&CheckpointHistory {
            has_run: true,
            ..CheckpointHistory::default()
        })
    }
}

/// Each library's files in an order in which it may write them. `#` is the step.
const SAVES: [(&str, &str); 12] = [
    (
        "checkpoint-#",
        "config.json model.safetensors training_args.bin optimizer.pt rng_state_0.pth trainer_state.json rng_state_1.pth",
    ),
    (
        "checkpoint-#",
        "adapter_model.safetensors adapter_config.json training_args.bin trainer_state.json",
    ),
    (
        "checkpoint-#",
        "rng_state_1.pth config.json training_args.bin rng_state_0.pth trainer_state.json",
    ),
    ("step-#", "__0_0.distcp __1_0.distcp .metadata"),
    (
        "iter_000000#",
        "common.pt __0_0.distcp .metadata metadata.json ../latest_checkpointed_iteration.txt=#",
    ),
    (
        "iter_000000#",
        "mp_rank_00/model_optim_rng.pt mp_rank_01/model_optim_rng.pt ../latest_checkpointed_iteration.txt=#",
    ),
    ("model-#", "common.pt __0_0.distcp .metadata metadata.json"),
    (
        "global_step#",
        "mp_rank_00_model_states.pt zero_pp_rank_0_mp_rank_00_optim_states.pt ../latest=global_step#",
    ),
    (
        "step#.ckpt",
        "checkpoint/mp_rank_00_model_states.pt latest=checkpoint",
    ),
    ("step#.ckpt", "__0_0.distcp .metadata meta.pt"),
    (
        "#",
        r#"_CHECKPOINT_METADATA={"commit_timestamp_nsecs":~null} default/manifest.ocdbt=a _CHECKPOINT_METADATA={"commit_timestamp_nsecs":~1}"#,
    ),
    ("state-#", "optimizer.bin scheduler.bin random_states_0.pkl"),
];

#[test]
fn a_checkpoint_is_chosen_only_after_its_last_file() {
    for (name, files) in SAVES {
        let (mut fixture, mut complete) = (Fixture::new("*"), None);
        for step in ["1", "2"] {
            for file in files.split(' ') {
                assert_eq!(fixture.chosen(), complete, "{name} before {file}");
                fixture.write(
                    &format!("{name}/{file}")
                        .replace('#', step)
                        .replace('~', " "),
                );
            }
            complete = Some(name.replace('#', step));
        }
        assert_eq!(fixture.chosen(), complete);
    }
}

#[test]
fn an_unknown_layout_is_compared_with_the_checkpoints_before_it() {
    let mut fixture = Fixture::new("s*");
    for file in ["s1/rank0.pt", "s1/rank1.pt", "s2/rank0.pt"] {
        fixture.write(file);
    }
    assert_eq!(fixture.chosen().unwrap(), "s1");
    fixture.write("s2/rank1.pt");
    fixture.write("s1/converted.safetensors");
    assert_eq!(fixture.chosen().unwrap(), "s2");
}

#[test]
fn a_checkpoint_that_is_being_overwritten_is_incomplete_but_a_copied_one_is_not() {
    let mut fixture = Fixture::new("last");
    for file in ["last/__0_0.distcp", "last/.metadata", "last/__0_0.distcp"] {
        fixture.write(file);
    }
    assert_eq!(fixture.chosen(), None);
    let copied = fixture
        .directory
        .choose(&CheckpointHistory::default(), &mut drop)
        .unwrap();
    let history = CheckpointHistory {
        has_run: true,
        latest: copied.chosen,
        rejected: Vec::new(),
    };
    assert_eq!(fixture.choose(&history).unwrap(), "last");
}

#[test]
fn numbers_order_a_series_and_times_order_the_rest() {
    let mut fixture = Fixture::new("*/*.pt");
    for (file, newest) in [
        ("a/10.pt", "a/10.pt"),
        ("a/9.pt", "a/10.pt"),
        ("a/loss-0.9.pt", "a/loss-0.9.pt"),
        ("a/loss-0.1.pt", "a/loss-0.1.pt"),
        ("a/11.pt", "a/11.pt"),
    ] {
        fixture.write(file);
        assert_eq!(fixture.chosen().unwrap(), newest);
    }
}

#[test]
fn quarantine_keeps_the_tracker_true() {
    let mut fixture = Fixture::new("global_step*");
    fixture.directory.spec.quarantine = true;
    for file in [
        "global_step1/a_model_states.pt",
        "global_step2/a_model_states.pt",
        "latest=global_step2",
    ] {
        fixture.write(file);
    }
    let rejected = vec![
        fixture
            .directory
            .contents("global_step2")
            .unwrap()
            .unwrap()
            .version,
    ];
    assert_eq!(
        fixture
            .choose(&CheckpointHistory {
                rejected,
                ..CheckpointHistory::default()
            })
            .unwrap(),
        "global_step1"
    );
    assert_eq!(
        fs::read_to_string(fixture.directory.path.join("latest")).unwrap(),
        "global_step1"
    );
}

#[test]
fn the_copy_of_a_removed_checkpoint_comes_back_only_in_the_same_run() {
    let mut fixture = Fixture::new("last");
    fixture.directory.spec.keep_copy = true;
    fixture.write("last/model.pt");
    let original = fixture.directory.path.join("last");
    fixture
        .directory
        .keep_copy(&Contents::read(&original, "last").unwrap().unwrap().version)
        .unwrap();
    fs::remove_dir_all(&original).unwrap();
    assert_eq!(fixture.chosen().unwrap(), "last");
    fs::remove_dir_all(&original).unwrap();
    assert_eq!(
        (
            fixture.choose(&CheckpointHistory::default()),
            fixture.chosen()
        ),
        (None, None)
    );
}

#[test]
fn a_watch_reports_each_save_once_and_waits_for_one_that_it_cannot_verify() {
    let mut fixture = Fixture::new("*");
    fixture.write("1.pt");
    let mut watch = Watch::new(&fixture.directory).unwrap();
    let mut look = |file: Option<&str>, seconds| {
        if let Some(file) = file {
            fixture.write(file);
        }
        let (SaveReport { saved, saving }, _) = watch
            .look(&fixture.directory, Duration::from_secs(seconds))
            .unwrap();
        format!(
            "{:?} {saving:?}",
            Vec::from_iter(saved.iter().map(|(saved, _)| &saved.name))
        )
        .replace('"', "")
    };
    assert_eq!(look(None, 0), "[] None");
    assert_eq!(look(Some("1.pt=PK"), 1), "[] Some(1.pt)");
    assert_eq!(look(Some("1.pt"), 2), "[1.pt] None");
    assert_eq!(look(Some("2.txt=a"), 3), "[] Some(2.txt)");
    assert_eq!(look(None, 5), "[2.txt] None");
    assert_eq!(look(Some("3.pt="), 6), "[] Some(3.pt)");
    assert_eq!(look(None, 600), "[] None");
}

#[test]
fn every_truncation_of_a_file_shows() {
    let folder = tempfile::tempdir().unwrap();
    for name in ["a.pt", "a.safetensors", "a.json"] {
        let (path, bytes) = (folder.path().join(name), whole(name));
        for length in 0..=bytes.len() {
            fs::write(&path, &bytes[..length]).unwrap();
            let expected = if length == bytes.len() {
                Integrity::Whole
            } else {
                Integrity::Torn
            };
            assert_eq!(
                integrity(&path).unwrap(),
                expected,
                "{name} of {length} bytes"
            );
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn a_damaged_file_gets_a_verdict(name in "a\\.(pt|safetensors|json)", at in 0..200usize, byte: u8) {
        let (folder, mut bytes) = (tempfile::tempdir().unwrap(), whole(&name));
        let at = at % bytes.len();
        bytes[at] = byte;
        fs::write(folder.path().join(&name), bytes).unwrap();
        prop_assert!(integrity(&folder.path().join(name)).is_ok());
    }
}
