//! The decisions of the `nvshmem` preset.

use crate::env_rules::path_list;
use rankrun_model::{Changes, Environment, Interface};

const ORIGIN: &str = "preset nvshmem";
const INTERFACE: &str = "NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME";
const FAMILY: &str = "NVSHMEM_BOOTSTRAP_UID_SOCK_FAMILY";

pub struct Installation {
    pub home: String,
    /// The directory that holds `libnvshmem_host`.
    pub libraries: String,
    pub found_in: &'static str,
}

/// Variables, and what the user should be told about them.
#[derive(Debug, Default)]
pub struct Decision {
    pub changes: Changes,
    /// Where NVSHMEM is, which is seldom different between nodes.
    pub location: String,
    pub warnings: Vec<String>,
}

pub fn decide(
    env: &Environment,
    found: Option<Installation>,
    interfaces: &[Interface],
) -> Decision {
    let mut decision = Decision::default();
    decision.use_installation(env, found);
    decision.choose_interface(env, interfaces);
    decision
}

/// The interfaces that a value of `NCCL_SOCKET_IFNAME` selects, in the order of its list.
fn selected<'a>(filter: &str, interfaces: &'a [Interface]) -> Vec<&'a Interface> {
    let (excluding, filter) = filter
        .strip_prefix('^')
        .map_or((false, filter), |f| (true, f));
    let (exact, filter) = filter
        .strip_prefix('=')
        .map_or((false, filter), |f| (true, f));
    let position = |interface: &Interface| {
        let fits =
            |name: &str| interface.name == name || !exact && interface.name.starts_with(name);
        filter
            .split(',')
            .filter(|name| !name.is_empty())
            .position(fits)
    };
    let is_chosen = |interface: &&Interface| position(interface).is_some() != excluding;
    let mut chosen: Vec<_> = interfaces.iter().filter(is_chosen).collect();
    chosen.sort_by_key(|interface| (interface.address.is_loopback(), position(interface)));
    chosen
}

impl Decision {
    fn use_installation(&mut self, env: &Environment, found: Option<Installation>) {
        let Some(Installation {
            home,
            libraries,
            found_in,
        }) = found
        else {
            self.location = String::from(
                "NVSHMEM was not found in NVSHMEM_HOME, the Python package nvidia.nvshmem or the \
                 loader's path; set NVSHMEM_HOME",
            );
            return;
        };
        self.location = format!("NVSHMEM is in {home}, from {found_in}");
        for name in ["NVSHMEM_HOME", "NVSHMEM_DIR"] {
            if env.get(name).is_none_or(String::is_empty) {
                self.changes.set(name, &home, ORIGIN);
            }
        }
        let path = env.get("LD_LIBRARY_PATH").map_or("", String::as_str);
        self.changes
            .set("LD_LIBRARY_PATH", path_list(&[&libraries, path]), ORIGIN);
    }

    fn choose_interface(&mut self, env: &Environment, interfaces: &[Interface]) {
        let read = |name: &str| env.get(name).filter(|value| !value.is_empty());
        let (source, filter) = match (read("NCCL_SOCKET_IFNAME"), read(INTERFACE)) {
            (Some(filter), _) => ("NCCL_SOCKET_IFNAME", filter),
            (None, Some(filter)) => (INTERFACE, filter),
            (None, None) => return,
        };
        let first = selected(filter, interfaces)
            .first()
            .map(|found| found.name.as_str());
        if first.is_none() {
            self.warnings.push(format!(
                "{source}={filter} matches no interface with an address"
            ));
        }
        let name = first.unwrap_or(filter.trim_start_matches('='));
        if source != INTERFACE {
            if let Some(own) = read(INTERFACE).filter(|own| *own != name) {
                self.warnings.push(format!(
                    "{INTERFACE} was {own}; it follows NCCL's and is now {name}"
                ));
            }
            self.changes.set(INTERFACE, name, ORIGIN);
        }
        let has_ipv4 = interfaces
            .iter()
            .any(|i| i.name == name && i.address.is_ipv4());
        if first.is_some() && !has_ipv4 && read(FAMILY).is_none_or(|family| family != "AF_INET6") {
            self.warnings.push(format!(
                "{name} has no IPv4 address, so {FAMILY} is now AF_INET6"
            ));
            self.changes.set(FAMILY, "AF_INET6", ORIGIN);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn decided(nccl: &str) -> (Environment, String) {
        let interface = |(name, address): (&str, &str)| Interface {
            name: name.into(),
            address: address.parse().unwrap(),
        };
        let interfaces = [
            ("lo", "127.0.0.1"),
            ("docker0", "10.1.0.1"),
            ("eth0", "10.0.0.1"),
            ("ib0", "fd00::1"),
        ];
        let mut env = [("NCCL_SOCKET_IFNAME", nccl), (INTERFACE, "eth0")]
            .map(|(name, value)| (name.into(), value.into()))
            .into();
        let decision = decide(&env, None, &interfaces.map(interface));
        decision.changes.apply(&mut env);
        (env, decision.location + &decision.warnings.join("\n"))
    }

    #[test]
    fn the_interface_follows_nccls_filter() {
        for (filter, name) in [
            ("=eth0", "eth0"),
            ("eth", "eth0"),
            ("^docker", "eth0"),
            ("wl,ib,eth", "ib0"),
            ("^=docker0,eth0", "ib0"),
        ] {
            let (env, notices) = decided(filter);
            assert_eq!(env[INTERFACE], name, "{filter}");
            assert_eq!(notices.contains("follows NCCL's"), name != "eth0");
            assert_eq!(env.contains_key(FAMILY), name == "ib0");
        }
        assert!(decided("=eth").1.contains("matches no interface"));
    }

    #[test]
    fn without_nvshmem_the_library_path_is_left_alone() {
        let (env, notices) = decided("eth0");
        assert!(!env.contains_key("LD_LIBRARY_PATH") && notices.contains("not found"));
    }
}
