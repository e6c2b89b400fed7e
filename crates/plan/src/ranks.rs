//! Turns a job into the commands of one node's ranks.

use crate::PlanError;
use crate::draft::Draft;
use crate::{Node, launchers, routes, variables};
use rankrun_model::spec::{Argument, Piece, Program, RoleField, RolePart, Template, Wrap};
use rankrun_model::{Channel, RankPlan};
use std::ffi::OsString;

/// Runs a script as torchrun's `--run-path` does.
const RUN_PATH: &str =
    "import runpy, sys; del sys.argv[0]; runpy.run_path(sys.argv[0], run_name='__main__')";

impl Node<'_> {
    /// One word, or one for each replica of a role.
    fn words(&self, word: &Template, plan: &Draft) -> impl Iterator<Item = OsString> + use<> {
        let is_list = matches!(&word.0[..], [Piece::Field { field }] if RoleField::parse(field).is_some_and(|field| matches!(field.part, RolePart::EachUrl(_))));
        let text = self.fill(word, plan);
        let each = is_list.then(|| Vec::from_iter(text.split(',').map(rankrun_text::to_os)));
        (!is_list)
            .then(|| rankrun_text::to_os(&text))
            .into_iter()
            .chain(each.into_iter().flatten())
    }

    fn argv(&self, plan: &Draft) -> Result<Vec<OsString>, PlanError> {
        let group = self.group;
        let python = self.facts.python.clone().unwrap_or("python".into());
        let lead: &[&str] = match group.command.program {
            _ if group.is_ray_node() => &["-u", "-c", include_str!("../python/ray_start.py")],
            Program::Executable => &[],
            Program::Script => &["-u"],
            Program::Module => &["-u", "-m"],
            Program::RunPath => &["-u", "-c", RUN_PATH],
        };
        let fill = |word| self.words(word, plan);
        let mut words: Vec<_> = group.command.words.iter().flat_map(fill).collect();
        launchers::add_arguments(self, plan.local_rank, &mut words);
        let on_restart = group
            .restart
            .arguments
            .iter()
            .filter(|_| self.assignment.attempt.0 > 0);
        let resume = group
            .golden
            .iter()
            .flat_map(|golden| &golden.resume)
            .filter(|_| self.facts.prepared.resumed);
        let by_node = group
            .role
            .iter()
            .flat_map(|role| match self.assignment.place.node_rank.0 {
                0 => &role.first_node_arguments,
                _ => &role.other_node_arguments,
            });
        for Argument(argument) in group
            .arguments
            .iter()
            .chain(by_node)
            .chain(resume.flat_map(|resume| &resume.arguments))
            .chain(on_restart.filter(|_| !self.facts.prepared.resumed))
        {
            if self.has_values(argument, plan)? {
                words.extend(argument.iter().flat_map(fill));
            }
        }
        let is_chosen = |wrap: &&Wrap| wrap.ranks.contains(&self.assignment.place, plan.local_rank);
        let wrapper = group
            .wrap
            .iter()
            .filter(is_chosen)
            .flat_map(|wrap| &wrap.with);
        let lead = (!lead.is_empty())
            .then_some(python.into())
            .into_iter()
            .chain(lead.iter().map(OsString::from));
        Ok(wrapper.flat_map(fill).chain(lead).chain(words).collect())
    }
}

/// The plans of the node's ranks, in local-rank order.
pub fn plan(node: Node) -> Result<Vec<RankPlan>, PlanError> {
    drafts(node)
        .map(|draft| Ok(draft?.finish(&node.facts.prepared.setup)))
        .collect()
}

/// As [`plan`], short of the last step.
pub fn drafts(node: Node) -> impl Iterator<Item = Result<Draft, PlanError>> {
    let expressions: Vec<_> = node
        .group
        .templates()
        .flat_map(Template::expressions)
        .collect();
    let plan_rank = move |local| {
        let mut plan = Draft::new(RankPlan {
            rank: node.assignment.place.rank(local),
            local_rank: local,
            host: node.facts.host.clone(),
            cwd: node.facts.cwd.clone(),
            limits: node.facts.prepared.limits.clone(),
            ..RankPlan::default()
        });
        expressions
            .iter()
            .try_for_each(|expression| node.check_arithmetic(expression, &plan))?;
        variables::set_all(&node, &mut plan)?;
        plan.argv = node.argv(&plan)?;
        plan.stdout = routes::route(&node, &plan, Channel::Stdout);
        plan.stderr = routes::route(&node, &plan, Channel::Stderr);
        Ok(plan)
    };
    node.assignment.place.local_ranks().map(plan_rank)
}
