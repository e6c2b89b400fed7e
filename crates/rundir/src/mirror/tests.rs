use super::{Depth, Mirror, Wanted};
use crate::RunDir;
use crate::log_writer::append_to;
use proptest::prelude::*;
use std::collections::BTreeMap;
use std::io::Write;
use std::path::PathBuf;

const FILES: [&str; 5] = [
    "events.jsonl",
    "logs/attempt-0/rank-0.out",
    "logs/attempt-0/rank-1.out.64",
    "logs/attempt-0/index/rank-0.out",
    "monitor/n1.csv",
];

fn append(dir: &RunDir, name: &str, text: &str) {
    append_to(&dir.path().join(name))
        .unwrap()
        .write_all(text.as_bytes())
        .unwrap();
}

fn update(mirror: &RunDir, original: &RunDir, depth: Depth) {
    let mut mirror = Mirror::open(mirror).unwrap();
    mirror.forget_update();
    while mirror
        .update(
            &original.export(&mirror.wanted(depth).unwrap(), "").unwrap(),
            depth,
        )
        .unwrap()
    {}
}

fn content(dir: &RunDir) -> BTreeMap<PathBuf, Vec<u8>> {
    let files = dir.own_files().into_iter().filter_map(|(path, _)| {
        Some((
            path.strip_prefix(dir.path()).ok()?.to_owned(),
            std::fs::read(path).ok()?,
        ))
    });
    files
        .filter(|(path, _)| !path.starts_with(super::FOLDER))
        .collect()
}

#[test]
fn a_second_original_follows_the_first() {
    let folder = tempfile::tempdir().unwrap();
    let [mirror, first, second] =
        ["mirror", "first", "second"].map(|name| RunDir::at(folder.path().join(name)));
    append(&first, FILES[0], "first\n");
    first.write("summary.json", b"{}").unwrap();
    append(&second, FILES[0], "second\n");
    for original in [&first, &second, &second] {
        update(&mirror, original, Depth::Whole);
    }
    assert_eq!(
        content(&mirror),
        [(FILES[0].into(), b"first\nsecond\n".into())].into()
    );
}

#[test]
fn an_export_cannot_write_outside_the_mirror() {
    let folder = tempfile::tempdir().unwrap();
    for path in [
        "../escaped",
        "/tmp/escaped",
        "job.json",
        "mirror/files.json",
    ] {
        let mut export = flate2::write::GzEncoder::new(Vec::new(), Default::default());
        let header = r#"{"original": "x", "is_live": true, "has_more": false, "summaries": []}"#;
        writeln!(
            export,
            "{header}\n{}",
            serde_json::json!({"path": path, "offset": 0, "len": 0, "modified": 1})
        )
        .unwrap();
        let refusal = Mirror::open(&RunDir::at(folder.path()))
            .unwrap()
            .update(&export.finish().unwrap(), Depth::Whole);
        assert!(
            refusal.unwrap_err().to_string().contains("not valid"),
            "{path}"
        );
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), cases: 48, ..ProptestConfig::default() })]

    #[test]
    fn a_whole_update_fills_every_gap(steps in prop::collection::vec((0..FILES.len(), 0..40_usize, 0..400_u64, any::<bool>()), 1..12)) {
        let folder = tempfile::tempdir().unwrap();
        let [mirror, original] = ["mirror", "original"].map(|name| RunDir::at(folder.path().join(name)));
        append(&original, FILES[0], "begun\n");
        for (number, (file, lines, budget, is_last_export)) in steps.into_iter().enumerate() {
            append(&original, FILES[file], &format!("{number:>15}\n").repeat(lines));
            if is_last_export {
                let export = original.export(&Wanted::from_scratch(Depth::Ends(budget)), "").unwrap();
                Mirror::open(&mirror).unwrap().collect(number.to_string(), &export).unwrap();
            } else {
                update(&mirror, &original, Depth::Ends(budget));
            }
        }
        update(&mirror, &original, Depth::Whole);
        prop_assert_eq!(content(&mirror), content(&original));
    }
}
