//! Messages between an agent and its coordinator, and the events that they become.

#![no_main]

use rankrun_control::wire::{ToAgent, ToCoordinator};
use rankrun_model::Event;
use rankrun_transport::output_frame::OutputFrame;
use serde::Serialize;
use serde::de::DeserializeOwned;

/// What one side can read, it can pass on unchanged.
fn round_trip<T: Serialize + DeserializeOwned>(bytes: &[u8]) {
    if let Ok(message) = serde_json::from_slice::<T>(bytes) {
        let sent = serde_json::to_string(&message).unwrap();
        let received: T = serde_json::from_str(&sent).unwrap();
        assert_eq!(serde_json::to_string(&received).unwrap(), sent);
    }
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    round_trip::<ToCoordinator>(bytes);
    round_trip::<ToAgent>(bytes);
    round_trip::<Event>(bytes);
    if let Ok((frame, output)) = OutputFrame::parse(bytes) {
        let sent = frame.with(output).unwrap();
        assert_eq!(OutputFrame::parse(&sent).unwrap(), (frame, output));
    }
});
