//! A rank's plan while it is being made.
//!
//! Its variables are a list of assignments in one buffer. A map would cost four allocations for
//! each, which `rankrun plan` cannot afford for thousands of ranks.

use rankrun_model::{Changes, RankPlan};
use std::fmt::{Display, Write};
use std::ops::{Deref, DerefMut};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Assigned<'a> {
    pub name: &'a str,
    /// `None` unsets.
    pub value: Option<&'a str>,
    pub origin: &'a str,
}

#[derive(Clone, Debug, Default)]
pub struct Variables {
    text: String,
    /// Where each name, origin and value starts, where the value ends, and whether there is one.
    spans: Vec<([usize; 4], bool)>,
}

impl Variables {
    /// In the order in which they were made. Of those with one name, the last counts.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = Assigned<'_>> {
        (0..self.spans.len()).map(|index| self.at(index))
    }

    pub fn at(&self, index: usize) -> Assigned<'_> {
        let ([name, origin, value, end], is_set) = self.spans[index];
        Assigned {
            name: &self.text[name..origin],
            origin: &self.text[origin..value],
            value: is_set.then(|| &self.text[value..end]),
        }
    }

    fn last_named(&self, wanted: &str) -> Option<Assigned<'_>> {
        let (text, mut spans) = (self.text.as_bytes(), self.spans.iter());
        let index = spans.rposition(|&([name, end, ..], _)| text[name..end] == *wanted.as_bytes());
        index.map(|index| self.at(index))
    }

    /// The indexes at which the two differ. `None` if they differ in length.
    pub fn differences<'a>(&'a self, other: &'a Self) -> Option<impl Iterator<Item = usize>> {
        let whole = |of: &'a Self, index: usize| {
            let ([name, origin, value, end], is_set) = of.spans[index];
            let bytes = &of.text.as_bytes()[name..end];
            (origin - name, value - name, is_set, bytes)
        };
        let differs = move |index: &usize| whole(self, *index) != whole(other, *index);
        (self.spans.len() == other.spans.len()).then(|| (0..self.spans.len()).filter(differs))
    }
}

/// It stands for its plan, whose `env` and `origins` stay empty until [`Draft::finish`].
pub struct Draft {
    plan: RankPlan,
    /// What goes on top of the node's setup.
    pub variables: Variables,
}

impl Draft {
    pub(crate) fn new(plan: RankPlan) -> Self {
        let variables = Variables {
            text: String::with_capacity(4096),
            spans: Vec::with_capacity(64),
        };
        Self { plan, variables }
    }

    pub(crate) fn put(&mut self, name: &str, value: Option<impl Display>, origin: &str) {
        let text = &mut self.variables.text;
        let start = text.len();
        text.push_str(name);
        text.push_str(origin);
        let value_start = text.len();
        let is_set = value.is_some_and(|value| write!(text, "{value}").is_ok());
        let span = [start, start + name.len(), value_start, text.len()];
        self.variables.spans.push((span, is_set));
    }

    pub(crate) fn set(&mut self, name: &str, value: impl Display, origin: &str) {
        self.put(name, Some(value), origin);
    }

    /// The outer `None` means that the draft leaves the variable as the node has it.
    pub(crate) fn get(&self, name: &str) -> Option<Option<&str>> {
        Some(self.variables.last_named(name)?.value)
    }

    pub fn finish(self, setup: &Changes) -> RankPlan {
        let Self {
            mut plan,
            variables,
        } = self;
        for Assigned {
            name,
            value,
            origin,
        } in assignments(setup).chain(variables.iter())
        {
            plan.env.insert(name.into(), value.map(String::from));
            plan.origins.insert(name.into(), origin.into());
        }
        plan
    }
}

pub fn assignments(changes: &Changes) -> impl Iterator<Item = Assigned<'_>> {
    changes.0.iter().map(|(name, change)| Assigned {
        name,
        value: change.value.as_deref(),
        origin: &change.origin,
    })
}

impl Deref for Draft {
    type Target = RankPlan;

    fn deref(&self) -> &RankPlan {
        &self.plan
    }
}

impl DerefMut for Draft {
    fn deref_mut(&mut self) -> &mut RankPlan {
        &mut self.plan
    }
}
