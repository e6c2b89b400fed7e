//! Lays one tree over another, and decides which `when` overlays apply.

use super::fill;
use super::reader::Reader;
use crate::yaml::{Node, Place, Value};

const HOOKS: [&str; 4] = ["once", "before", "after", "on_failure"];

/// Maps merge, lists replace, hooks add up and null deletes.
pub fn lay_over(base: &mut Node, over: &Node) {
    merge(base, over, &mut Vec::new());
}

fn merge<'a>(base: &mut Node, over: &'a Node, path: &mut Vec<&'a str>) {
    if matches!(path[..], ["hooks", hook] | ["roles", _, "hooks", hook] if HOOKS.contains(&hook))
        && !base.is_null()
    {
        base.value = Value::List([base.items(), over.items()].concat());
        return;
    }
    // A new default leaves the setting's other properties in force.
    if matches!(path[..], ["vars", _]) && base.is_map() != over.is_map() {
        let long = |node: &Node| {
            if node.is_map() {
                node.clone()
            } else {
                Node::map(&node.place, [("value", node.clone())])
            }
        };
        *base = long(base);
        return lay_over(base, &long(over));
    }
    let (Value::Map(entries), true) = (&mut base.value, over.is_map()) else {
        return base.clone_from(over);
    };
    for entry in over.entries() {
        if !entries.iter().any(|known| known.key == entry.key) {
            // A null that deletes nothing stays, for its reader to judge.
            entries.push(entry.clone());
        } else if entry.node.is_null() {
            entries.retain(|known| known.key != entry.key);
        } else {
            path.push(&entry.key);
            for known in entries.iter_mut().filter(|known| known.key == entry.key) {
                merge(&mut known.node, &entry.node, path);
            }
            path.pop();
        }
    }
}

impl Reader<'_> {
    /// Whether all of an overlay's `if` hold and none of its `unless`.
    pub(super) fn applies(&mut self, overlay: &Node) -> bool {
        if overlay.is_map()
            && !["if", "unless"]
                .iter()
                .any(|key| overlay.get(key).is_some())
        {
            self.refuse(&overlay.place, "an item of when needs if or unless");
            return false;
        }
        [("if", true), ("unless", false)]
            .iter()
            .all(|(key, wanted)| {
                let conditions = overlay.get(key).map(Node::items).unwrap_or_default();
                conditions.iter().all(|c| self.holds(c) == Some(*wanted))
            })
    }

    /// The comparison is found before variables are filled in, so no value can become one.
    fn holds(&mut self, condition: &Node) -> Option<bool> {
        const COMPARISONS: [&str; 6] = [" == ", " != ", " <= ", " >= ", " < ", " > "];
        let (typed, place) = (condition.scalar()?, &condition.place);
        let Some((left, comparison, right)) = fill::split_outside(typed, &COMPARISONS) else {
            let is_prose = fill::split_outside(typed.trim(), &[" ", "="]).is_some();
            if is_prose || typed.starts_with('$') && !typed.starts_with("${") {
                let why = "a condition is ${NAME}, or two values around ==, !=, <, <=, > or >= \
                           with spaces; list several to ask for all";
                self.refuse(place, why);
                return None;
            }
            let value = self.operand(typed, place)?.trim().to_ascii_lowercase();
            return Some(!matches!(value.as_str(), "" | "0" | "false"));
        };
        let (left, right) = (self.operand(left, place), self.operand(right, place));
        let (left, right) = (left?, right?);
        let numbers = left
            .trim()
            .parse::<f64>()
            .ok()
            .zip(right.trim().parse().ok());
        match (comparison.trim(), numbers) {
            ("==", _) => Some(left == right),
            ("!=", _) => Some(left != right),
            ("<", Some((left, right))) => Some(left < right),
            ("<=", Some((left, right))) => Some(left <= right),
            (">", Some((left, right))) => Some(left > right),
            (_, Some((left, right))) => Some(left >= right),
            (_, None) => {
                let why = format!("{left:?}{comparison}{right:?} needs two numbers");
                self.refuse(place, why);
                None
            }
        }
    }

    fn operand(&mut self, typed: &str, place: &Place) -> Option<String> {
        let typed = typed.trim();
        let unquoted = |quote| typed.strip_prefix(quote)?.strip_suffix(quote);
        let typed = unquoted('"').or(unquoted('\'')).unwrap_or(typed);
        Some(self.fill_text(typed, place)?.template.to_string())
    }
}
