//! Launchers that start in any order, and elect their coordinator over a simulated port.

use crate::election::{Action, Election, Observation};
use rankrun_model::{Address, Summary};
use rankrun_plan::{JobSize, JoinSettings, RankRequest, Role};
use std::collections::BTreeSet;
use std::time::Duration;

const TIMEOUT: Duration = Duration::from_secs(60);

struct Launcher {
    role: Role,
    /// It runs on the host that the address names.
    is_at_address: bool,
    starts: Duration,
}

#[derive(Debug, PartialEq)]
enum End {
    Coordinates,
    Joins,
    Fails(Box<Summary>),
}

fn elect(launchers: &[Launcher], port_is_foreign: bool) -> Vec<End> {
    let new = |launcher: &Launcher| {
        let settings = JoinSettings {
            address: Address::loopback(),
            ports: vec![29400],
            role: launcher.role,
            claim: RankRequest::ByName,
            size: JobSize::exactly(launchers.len() as u32),
            job_key: String::new(),
            store_at_endpoint: false,
            is_in_step: false,
            named_nodes: Vec::new(),
        };
        let mut election = Election::new(launcher.starts, settings, "host".into(), TIMEOUT);
        (election.start(), election)
    };
    let mut states: Vec<_> = launchers.iter().map(new).collect();
    let mut due: BTreeSet<_> = launchers
        .iter()
        .map(|launcher| launcher.starts)
        .zip(0..)
        .collect();
    let (mut ends, mut is_listening) = (Vec::new(), false);
    while let Some((now, index)) = due.pop_first() {
        let (action, election): &mut (Action, Election) = &mut states[index];
        let observation = match action {
            Action::Listen if is_listening || port_is_foreign => {
                Observation::CannotListen("in use".into())
            }
            Action::Listen => {
                is_listening = true;
                Observation::Listening
            }
            Action::Resolve => Observation::Resolved {
                has_address: true,
                is_this_host: launchers[index].is_at_address,
            },
            Action::Connect { .. } if is_listening => Observation::Connected,
            Action::Connect { .. } if port_is_foreign => Observation::Refused {
                is_own_job: false,
                why: "not rankrun".into(),
                is_final: false,
            },
            Action::Connect { .. } => Observation::Unreachable("refused".into()),
            Action::Retry { after, .. } => {
                due.insert((now + *after, index));
                *action = election.start();
                continue;
            }
            Action::Coordinate => {
                ends.push(End::Coordinates);
                continue;
            }
            Action::Join => {
                ends.push(End::Joins);
                continue;
            }
            Action::Fail(summary) => {
                ends.push(End::Fails(summary.clone()));
                continue;
            }
        };
        assert!(
            now <= launchers[index].starts + TIMEOUT * 2,
            "an election never ends"
        );
        *action = election.observe(now, observation);
        due.insert((now + Duration::from_millis(1), index));
    }
    ends
}

#[test]
fn exactly_one_launcher_coordinates_in_any_order() {
    for seed in 0..500 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let by_address = rng.bool();
        let launcher = |index| Launcher {
            role: match index {
                _ if by_address => Role::ByAddress,
                0 => Role::Coordinator,
                _ => Role::Agent,
            },
            is_at_address: index == 0 || rng.bool(),
            starts: Duration::from_millis(rng.u64(..[3, 30_000][seed as usize % 2])),
        };
        let ends = elect(&(0..4).map(launcher).collect::<Vec<_>>(), false);
        let count = |end| ends.iter().filter(|each| **each == end).count();
        assert_eq!(
            (count(End::Coordinates), count(End::Joins)),
            (1, 3),
            "seed {seed}"
        );
    }
}

#[test]
fn a_launcher_without_a_coordinator_says_why() {
    for (role, port_is_foreign, said) in [
        (Role::Agent, false, "no rendezvous within 1 min"),
        (Role::Coordinator, true, "cannot listen on port 29400"),
    ] {
        let ends = elect(
            &[Launcher {
                role,
                is_at_address: true,
                starts: Duration::ZERO,
            }],
            port_is_foreign,
        );
        let [End::Fails(summary)] = &ends[..] else {
            panic!("{ends:?}")
        };
        assert!(
            summary.cause.as_ref().unwrap().what.contains(said),
            "{summary:?}"
        );
    }
}
