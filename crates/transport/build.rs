//! Derives the protocol id from the sources that define what rankrun's processes send each other.
//!
//! A number that had to be raised by hand would be forgotten.

use sha2::{Digest, Sha256};
use std::error::Error;
use walkdir::WalkDir;

const SOURCES: [&str; 7] = [
    "../agent/src/standalone.rs",
    "../scheduler/src/agents.rs",
    "../control/src",
    "../transport/src",
    "../model/src",
    "../agent/src/mpi",
    "../plan/src/launch_mode.rs",
];

fn main() -> Result<(), Box<dyn Error>> {
    let mut hash = Sha256::new();
    for source in SOURCES {
        println!("cargo::rerun-if-changed={source}");
        for entry in WalkDir::new(source).sort_by_file_name() {
            let path = entry?.into_path();
            if path.extension().is_some_and(|extension| extension == "rs") {
                hash.update(std::fs::read(path)?);
            }
        }
    }
    println!(
        "cargo::rustc-env=RANKRUN_PROTOCOL={:.16}",
        hex::encode(hash.finalize())
    );
    Ok(())
}
