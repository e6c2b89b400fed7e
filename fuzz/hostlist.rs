//! Host lists and hostfiles.

#![no_main]

use rankrun_config::hostfile;

libfuzzer_sys::fuzz_target!(|text: &str| {
    if let Ok(names) = rankrun_text::hostlist::expand(text) {
        assert_eq!(
            rankrun_text::hostlist::expand(&names.join(",")).unwrap(),
            names
        );
    }
    for hosts in [hostfile::from_list(text), hostfile::parse(text)] {
        for host in hosts.unwrap_or_default() {
            // ssh would take it for an option.
            assert!(!host.name.is_empty() && !host.name.starts_with('-'));
        }
    }
});
