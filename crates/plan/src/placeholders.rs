//! Fills a template's holes for one rank.

use crate::Node;
use crate::PlanError;
use crate::draft::Draft;
use crate::scope::variable_of;
use rankrun_model::LocalRank;
use rankrun_model::spec::Template;
use rankrun_model::spec::template::NEEDED;
use rankrun_text::arithmetic::{self, ArithmeticError};

impl Node<'_> {
    /// A placeholder that differs between a node's ranks.
    fn of_rank(&self, field: &str, local: LocalRank) -> Option<String> {
        match field {
            "rank" => Some(self.assignment.place.rank(local).to_string()),
            "local_rank" => Some(local.to_string()),
            _ => self.facts.placements.get(local.0 as usize)?.field(field),
        }
    }

    fn of_node(&self, field: &str) -> Option<String> {
        let assignment = self.assignment;
        if let Some(field) = field.strip_prefix("first.") {
            return self.of_rank(field, LocalRank(0));
        } else if let Some(field) = field.strip_prefix("all.") {
            let each = assignment
                .place
                .local_ranks()
                .map(|local| self.of_rank(field, local));
            return Some(each.collect::<Option<Vec<_>>>()?.join(","));
        }

        Some(match field {
            "role" => self.group.torch.role.clone(),
            "world_size" => assignment.world_size.to_string(),
            "procs_per_node" => {
                (self.facts.prepared.procs_inside.max(assignment.place.procs)).to_string()
            }
            "main_address" => assignment.main_address.to_string(),
            "main_port" => assignment.port_text(),
            _ => return self.scope().value(field),
        })
    }

    /// A variable as `plan` has it so far.
    pub(crate) fn variable<'s>(&'s self, name: &str, plan: &'s Draft) -> Option<&'s str> {
        match plan.get(name) {
            Some(value) => value,
            None => self.facts.env.get(name).map(String::as_str),
        }
    }

    /// `None` where only a run can know.
    fn value(&self, field: &str, plan: &Draft) -> Option<String> {
        let Some(name) = variable_of(field) else {
            return self
                .of_rank(field, plan.local_rank)
                .or_else(|| self.of_node(field));
        };
        let prepared = &self.facts.prepared;
        let value = match prepared.exported.0.get(name) {
            Some(change) => change.value.as_deref(),
            None => self.variable(name, plan),
        };
        value
            .or((!prepared.incomplete).then_some(""))
            .map(String::from)
    }

    /// A placeholder whose value is not known stays in braces.
    pub(crate) fn fill(&self, template: &Template, plan: &Draft) -> String {
        let unknown = |field: &str| format!("{{{}}}", field.replace(NEEDED, "env."));
        template.render(|field| self.value(field, plan).unwrap_or_else(|| unknown(field)))
    }

    pub(crate) fn check_arithmetic(&self, expression: &str, plan: &Draft) -> Result<(), PlanError> {
        match arithmetic::evaluate(expression, |name| self.value(name, plan)?.parse().ok()) {
            // Outside an allocation, the minutes have no value.
            Ok(_) | Err(ArithmeticError::NotANumber(_)) => Ok(()),
            Err(why) => Err(PlanError::Arithmetic(expression.into(), why)),
        }
    }

    /// Whether an argument's variables and times have values. One that is needed and unset is an error.
    pub(crate) fn has_values(&self, words: &[Template], plan: &Draft) -> Result<bool, PlanError> {
        for field in words.iter().flat_map(Template::fields) {
            let may_be_missing =
                field.starts_with("env.") || field.starts_with("minutes_") || field == "checkpoint";
            if may_be_missing && self.value(field, plan).as_deref() == Some("") {
                return Ok(false);
            } else if let Some(name) = field.strip_prefix(NEEDED)
                && self.variable(name, plan).is_none()
                && !self.facts.prepared.incomplete
            {
                return Err(PlanError::UnsetVariable {
                    variable: name.into(),
                    argument: words[0].clone(),
                });
            }
        }
        Ok(true)
    }
}
