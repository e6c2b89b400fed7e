//! A flight-recorder dump, as a pickle or as JSON.

#![no_main]

use rankrun_diagnose::flight::{explain, read_dump};
use rankrun_model::Rank;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Ok((flight, mut absent)) = read_dump(bytes) {
        let idle = Default::default();
        let flights = [(Rank(0), &flight), (Rank(1), &idle), (Rank(2), &flight)];
        absent.retain(|rank| rank.0 > 2);
        assert!(!explain(&flights.into(), &absent).what.is_empty());
    }
});
