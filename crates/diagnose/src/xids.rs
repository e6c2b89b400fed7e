//! What the NVIDIA driver's error codes mean for a running job.

/// A code, its meaning, and whether the GPU is of no use until it is reset.
///
/// Whether 109 and the NVLink errors are fatal depends on details that NVML's event leaves out. The
/// driver's recovery action decides for them.
const KNOWN: [(u64, &str, bool); 31] = [
    (13, "a graphics engine exception", false),
    (31, "a memory page fault", false),
    (43, "a program's fault stopped it", false),
    (45, "clean-up after a program was ended", false),
    (46, "it has stopped processing", true),
    (48, "a double-bit ECC error", true),
    (62, "its power management unit has halted", true),
    (63, "bad memory is being mapped out", false),
    (64, "bad memory could not be mapped out", true),
    (74, "an NVLink error", false),
    (79, "it has fallen off the bus", true),
    (94, "a contained memory error", false),
    (95, "an uncontained memory error", true),
    (109, "a context switch timed out", false),
    (110, "a security fault", true),
    (119, "its firmware does not answer", true),
    (120, "an error in its firmware", true),
    (136, "an NVLink could not be trained", true),
    (140, "an unrecovered ECC error", true),
    (143, "it could not be initialised", true),
    (144, "an NVLink SAW error", false),
    (145, "an NVLink RLW error", false),
    (146, "an NVLink TLW error", false),
    (147, "an NVLink TREX error", false),
    (148, "an NVLink NVLPW_CTRL error", false),
    (149, "an NVLink NETIR error", false),
    (150, "an NVLink MSE error", false),
    (154, "its recovery action has changed", false),
    (155, "an NVLink was taken down", false),
    (156, "a bad unit is being retired", false),
    (158, "a fatal timeout", true),
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Xid(pub u64);

impl Xid {
    /// The GPU goes on working, but its memory or a unit of it is failing.
    pub fn shows_wear(self) -> bool {
        [63, 94, 156].contains(&self.0)
    }

    pub fn is_fatal(self) -> bool {
        KNOWN
            .iter()
            .any(|&(code, _, fatal)| code == self.0 && fatal)
    }
}

impl std::fmt::Display for Xid {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match KNOWN.iter().find(|(code, ..)| *code == self.0) {
            Some((code, meaning, _)) => write!(f, "Xid {code} ({meaning})"),
            None => write!(f, "Xid {}", self.0),
        }
    }
}
