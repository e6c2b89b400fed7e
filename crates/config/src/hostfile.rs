//! `--hosts`, and hostfiles in the styles of Open MPI, DeepSpeed and MPICH.

use rankrun_model::Address;
use rankrun_model::spec::{Host, ProcCount};
use rankrun_text::ParseError;
use rankrun_text::hostlist;
use std::collections::HashMap;
use std::net::Ipv6Addr;

/// Gathers hosts in order. One that is named again gains slots, as in PBS's node files.
#[derive(Default)]
struct Hosts {
    hosts: Vec<Host>,
    positions: HashMap<String, usize>,
}

impl Hosts {
    fn add(&mut self, name: &str, slots: Option<u32>) -> Result<(), ParseError> {
        let (user, host) = name.split_once('@').unwrap_or(("user", name));
        if user.parse::<Address>().is_err() || host.parse::<Address>().is_err() {
            return Err(ParseError::invalid(name, "a host name"));
        }
        match self.positions.get(name) {
            Some(&position) => {
                let known = &mut self.hosts[position].slots;
                *known = Some(known.unwrap_or(1) + slots.unwrap_or(1));
            }
            None => {
                self.positions.insert(name.into(), self.hosts.len());
                self.hosts.push(Host {
                    name: name.into(),
                    slots,
                });
            }
        }
        Ok(())
    }

    /// Adds `name` or `name:slots`.
    fn add_word(&mut self, word: &str, slots: Option<u32>) -> Result<(), ParseError> {
        match word.split_once(':') {
            Some((name, count)) if slots.is_some() && word.parse::<Ipv6Addr>().is_err() => {
                Err(ParseError::Malformed(format!(
                    "{word} has its slots twice, since :{count} is a number of slots too; give a port for {name} in ~/.ssh/config"
                )))
            }
            Some((name, count)) if word.parse::<Ipv6Addr>().is_err() => {
                // MPICH allows further fields after the count.
                self.add(
                    name,
                    Some(slot_count(count.split(':').next().unwrap_or(count))?),
                )
            }
            _ => self.add(word, slots),
        }
    }

    fn add_line(&mut self, line: &str) -> Result<(), ParseError> {
        let line = line.split('=').map(str::trim).collect::<Vec<_>>().join("=");
        let mut words = line.split_whitespace();
        let Some(pattern) = words.next() else {
            return Ok(());
        };
        let (mut slots, mut most) = (None, None);
        for word in words {
            match word.split_once('=') {
                Some(("slots" | "cpu" | "count", count)) => slots = Some(slot_count(count)?),
                Some(("max_slots" | "max-slots", count)) => most = Some(slot_count(count)?),
                _ => {
                    return Err(ParseError::invalid(
                        word,
                        "understood; write HOST slots=N or HOST:N",
                    ));
                }
            }
        }
        hostlist::expand(pattern)?
            .iter()
            .try_for_each(|word| self.add_word(word, slots.or(most)))
    }

    fn finish(self) -> Result<Vec<Host>, ParseError> {
        if self.hosts.is_empty() {
            Err(ParseError::Malformed("it names no host".into()))
        } else {
            Ok(self.hosts)
        }
    }
}

fn slot_count(text: &str) -> Result<u32, ParseError> {
    let count = text
        .parse()
        .ok()
        .filter(|count| (1..=ProcCount::MOST).contains(count));
    count.ok_or_else(|| {
        ParseError::invalid(
            text,
            format!("a number of slots (1 to {})", ProcCount::MOST),
        )
    })
}

/// Reads the value of `--hosts`.
pub fn from_list(list: &str) -> Result<Vec<Host>, ParseError> {
    let mut hosts = Hosts::default();
    hostlist::expand(list)?
        .iter()
        .try_for_each(|word| hosts.add_word(word, None))?;
    hosts.finish()
}

/// Reads a hostfile's content.
pub fn parse(text: &str) -> Result<Vec<Host>, ParseError> {
    let mut hosts = Hosts::default();

    for (index, line) in text.lines().enumerate() {
        let line = line.split('#').next().unwrap_or_default();
        hosts
            .add_line(line)
            .map_err(|why| why.at(format!("line {}", index + 1)))?;
    }
    hosts.finish()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(bytes: &[u8]) -> Result<Vec<Host>, ParseError> {
        parse(&rankrun_sys::files::read_text_from(bytes, 1024).unwrap())
    }

    fn shown(hosts: Vec<Host>) -> String {
        let show = |host: &Host| format!("{}/{}", host.name, host.slots.unwrap_or(0));
        hosts.iter().map(show).collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn every_style_reads() {
        for (text, hosts) in [
            ("a slots=2 max_slots=4\nb slots = 1\n", "a/2 b/1"),
            ("a:2\nb:1:binding=user\nc", "a/2 b/1 c/0"),
            ("a\na\nb\n", "a/2 b/0"),
            (
                "\u{feff}# mine\r\n\r\n a\tslots=2 # big\r\nme@b\r\n",
                "a/2 me@b/0",
            ),
            (
                "gpu[1-2] slots=8\nfd00::1 slots=2",
                "gpu1/8 gpu2/8 fd00::1/2",
            ),
        ] {
            assert_eq!(shown(read(text.as_bytes()).unwrap()), hosts);
        }
        assert_eq!(shown(read(b"\xff\xfea\0:\x002\0\r\0\n\0").unwrap()), "a/2");
        assert_eq!(shown(from_list("n[1-2]:4,m").unwrap()), "n1/4 n2/4 m/0");
    }

    #[test]
    fn faults_name_their_line() {
        for (text, fault) in [
            ("a\r\nb slots=many", "line 2: \"many\""),
            ("a slot=2", "line 1: \"slot=2\""),
            ("-oProxyCommand", "not a host name"),
            ("a:0", "slots"),
            ("n1:22 slots=2", "line 1: n1:22 has its slots twice"),
            ("# nothing", "no host"),
        ] {
            assert!(
                read(text.as_bytes())
                    .unwrap_err()
                    .to_string()
                    .contains(fault),
                "{text}"
            );
        }
    }
}
