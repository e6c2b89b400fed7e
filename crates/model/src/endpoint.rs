//! Where a job's roles listen.

use crate::Address;
use crate::spec::{RoleField, RolePart};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

/// Of one replica.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Endpoint {
    /// That of its first node.
    pub address: Address,
    /// By name.
    pub ports: BTreeMap<String, u16>,
}

/// What a role's node is told before each attempt.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Endpoints {
    /// The node's own address, with its group's ports.
    pub own: Endpoint,
    /// The replicas of each role that its placeholders name.
    pub roles: BTreeMap<String, Vec<Endpoint>>,
}

impl Endpoints {
    /// `replica` is the asker's. Of a role with several replicas it gets the one with its own number, in rotation.
    pub fn value(&self, field: &str, replica: u32) -> Option<String> {
        if field == "address" {
            return Some(self.own.address.to_string());
        } else if let Some(name) = field.strip_prefix("port.") {
            return Some(self.own.ports.get(name)?.to_string());
        }
        let RoleField { role, part } = RoleField::parse(field)?;
        let all = self.roles.get(role)?;
        let one = all.get((replica as usize).checked_rem(all.len())?)?;
        let url = |endpoint: &Endpoint, name: &str| {
            Some(format!(
                "http://{}",
                endpoint.address.with_port(*endpoint.ports.get(name)?)
            ))
        };
        match part {
            RolePart::Address => Some(one.address.to_string()),
            RolePart::Addresses => {
                Some(Vec::from_iter(all.iter().map(|each| each.address.as_str())).join(","))
            }
            RolePart::Port(name) => Some(one.ports.get(name)?.to_string()),
            RolePart::Url(name) => url(one, name),
            RolePart::Urls(name) | RolePart::EachUrl(name) => Some(
                all.iter()
                    .map(|each| url(each, name))
                    .collect::<Option<Vec<_>>>()?
                    .join(","),
            ),
        }
    }
}
