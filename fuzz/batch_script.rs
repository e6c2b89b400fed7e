//! A batch script for `rankrun init --from`.

#![no_main]

libfuzzer_sys::fuzz_target!(|script: &str| {
    let job_file = rankrun_config::batch_script::draft_job_file(script, "train.sh");
    assert!(job_file.contains("command:"));
});
