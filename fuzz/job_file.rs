//! A job file, which may name itself as an `env_file` or under `extends`.

#![no_main]

use rankrun_config::file::{self, Request};
use rankrun_model::spec::JobSpec;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let directory = tempfile::tempdir().unwrap();
    std::fs::write(directory.path().join("job.yaml"), bytes).unwrap();
    let request = Request {
        env: &[("HOME".into(), "/home/a".into())].into(),
        cwd: directory.path(),
        settings: &Default::default(),
        sets: &[],
        elsewhere: false,
        files: &Default::default(),
    };
    drop(file::sweep(Some("job.yaml"), &[], &request));
    match file::load("job.yaml".as_ref(), &request) {
        Err(problems) => assert!(!problems.to_string().is_empty()),
        Ok(draft) => {
            // Agents get the job as JSON.
            let job = draft.finish();
            let sent = serde_json::to_vec(&job).unwrap();
            assert_eq!(serde_json::from_slice::<JobSpec>(&sent).unwrap(), job);
        }
    }
});
