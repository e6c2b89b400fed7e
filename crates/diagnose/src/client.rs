//! Tells a program that has lost its server from one that has failed by itself.

use rankrun_model::{Cause, Kind};

/// In lower case. They are the words of Python's HTTP clients, gRPC, Ray and curl.
const SIGNS: [&str; 22] = [
    "connection",
    "connecterror",
    "failed to connect",
    "couldn't connect",
    "timeout",
    "timed out",
    "disconnected",
    "broken pipe",
    "brokenpipe",
    "incompleteread",
    "protocolerror",
    "readerror",
    "urlerror",
    "empty reply",
    "unavailable",
    "bad gateway",
    "server error",
    "http error 5",
    "deadline_exceeded",
    "nodediederror",
    "actordiederror",
    "workercrashederror",
];
/// A program that chooses its exit code says why in its last lines.
const LAST_LINES: usize = 3;

/// Whether another of the job's programs may be behind this failure.
pub fn may_have_lost_a_peer(cause: &Cause) -> bool {
    let has_sign = |line: &String| {
        let line = line.to_ascii_lowercase();
        SIGNS.iter().any(|sign| line.contains(sign))
    };
    match cause.kind {
        Kind::Network | Kind::CollectiveTimeout | Kind::Rendezvous | Kind::Hang => true,
        Kind::Exception | Kind::Environment => cause.error.iter().any(has_sign),
        Kind::ExitCode => cause.evidence.iter().rev().take(LAST_LINES).any(has_sign),
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_clients_error_is_told_from_a_programs_own() {
        for (error, expected) in [
            (
                "urllib.error.URLError: <urlopen error [Errno 111] Connection refused>",
                true,
            ),
            (
                "requests.exceptions.ReadTimeout: HTTPConnectionPool(host='n1', port=8000): Read timed out.",
                true,
            ),
            (
                "http.client.RemoteDisconnected: Remote end closed connection without response",
                true,
            ),
            ("urllib.error.HTTPError: HTTP Error 502: Bad Gateway", true),
            ("urllib.error.HTTPError: HTTP Error 404: Not Found", false),
            ("KeyError: 'reward'", false),
        ] {
            assert_eq!(
                may_have_lost_a_peer(&Cause::of_error(Kind::Exception, "rank 0", error)),
                expected,
                "{error}"
            );
        }
    }
}
