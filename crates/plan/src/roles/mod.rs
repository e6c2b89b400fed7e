//! Planning for a job with roles: their order, their nodes and their GPUs.

pub mod gpus;
mod layout;
mod order;

pub use layout::{RoleNodes, lay_out, nodes_needed};
pub use order::RoleGraph;

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum RoleError {
    #[error("the roles need {} ({sum}), but {provider} has {offered}\n  hint: `beside` puts a role on the nodes of another", rankrun_text::counted(*needed, "node"))]
    TooFewNodes {
        needed: u32,
        sum: String,
        provider: &'static str,
        offered: u32,
    },
    #[error("{role} needs {} beside {host}, which has {offered}", rankrun_text::counted(*needed, "node"))]
    TooFewBeside {
        role: String,
        needed: u32,
        host: String,
        offered: u32,
    },
    #[error("the {nodes} nodes of {role} cannot be divided evenly among its {replicas} replicas")]
    UnevenReplicas {
        role: String,
        nodes: u32,
        replicas: u32,
    },
    #[error("the roles ask for {} on one node ({sum}), but it has {offered}", rankrun_text::counted(*needed, "GPU"))]
    TooFewGpus {
        needed: u32,
        sum: String,
        offered: u32,
    },
    #[error("{} share a node with {}; give all but one of them `gpus`, which may be 0", roles.join(" and "), rankrun_text::counted(*offered, "GPU"))]
    UndividedGpus { roles: Vec<String>, offered: u32 },
    #[error("{role} needs {} on one node, where the other roles leave {left}; write `gpus: 0` if it needs none", rankrun_text::counted(*replicas, "GPU"))]
    NoGpuLeft {
        role: String,
        replicas: u32,
        left: u32,
    },
}
