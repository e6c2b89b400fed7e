//! Cuts a value into text, `{placeholder}`s, `${VAR}`s and arithmetic.

use crate::yaml::DEEPEST;
use rankrun_model::spec::template::{is_field, is_role_field};
use rankrun_text::ParseError;
use rankrun_text::name_length;

#[derive(Debug, PartialEq)]
pub enum Part<'a> {
    Text(&'a str),
    Field(&'a str),
    Variable(&'a str, Otherwise<'a>),
    /// `${{ … }}`.
    Arithmetic(Vec<Part<'a>>),
}

/// What stands in for a variable that is unset or empty.
#[derive(Debug, PartialEq)]
pub enum Otherwise<'a> {
    Nothing,
    Default(Vec<Part<'a>>),
    Refuse(&'a str),
}

/// The length of the `${…}` that `text` starts with.
pub fn variable_length(text: &str) -> Option<usize> {
    let mut open = 0usize;
    for (index, byte) in text.strip_prefix("${")?.bytes().enumerate() {
        match byte {
            b'{' => open += 1,
            b'}' if open == 0 => return Some(index + 3),
            b'}' => open -= 1,
            _ => {}
        }
    }
    None
}

/// `roles` are the names of the file's roles.
pub fn parts<'a>(text: &'a str, roles: &[&str]) -> Result<Vec<Part<'a>>, ParseError> {
    nested_parts(text, roles, 0)
}

fn nested_parts<'a>(
    text: &'a str,
    roles: &[&str],
    depth: usize,
) -> Result<Vec<Part<'a>>, ParseError> {
    if depth > DEEPEST {
        return Err(ParseError::Unsupported(format!(
            "defaults nest past the limit of {DEEPEST} levels"
        )));
    }
    let mut parts = Vec::new();
    let mut rest = text;
    while let Some(start) = rest.find(['$', '{']) {
        parts.push(Part::Text(&rest[..start]));
        rest = &rest[start..];
        let (part, length) = if rest.starts_with("$$") {
            (Part::Text("$"), 2)
        } else if rest.starts_with("${") {
            let length = variable_length(rest).ok_or(ParseError::Malformed(
                "a \"${\" is never closed; write \"$${\" for the text itself".into(),
            ))?;
            (variable(&rest[2..length - 1], roles, depth)?, length)
        } else if let Some(name) = field_at(rest, roles) {
            (Part::Field(name), name.len() + 2)
        } else if let Some(name) = field_at(&rest[1..], roles)
            && rest.starts_with('{')
            && rest[name.len() + 3..].starts_with('}')
        {
            (Part::Text(&rest[1..name.len() + 3]), name.len() + 4)
        } else {
            (Part::Text(&rest[..1]), 1)
        };
        parts.push(part);
        rest = &rest[length..];
    }
    parts.push(Part::Text(rest));
    Ok(parts)
}

fn field_at<'a>(text: &'a str, roles: &[&str]) -> Option<&'a str> {
    let inner = text.strip_prefix('{')?;
    let end = inner.find(|c: char| !c.is_ascii_alphanumeric() && !"_.-".contains(c))?;
    Some(&inner[..end]).filter(|name| {
        inner[end..].starts_with('}') && (is_field(name) || is_role_field(name, roles))
    })
}

fn variable<'a>(inner: &'a str, roles: &[&str], depth: usize) -> Result<Part<'a>, ParseError> {
    if let Some(expression) = inner
        .strip_prefix('{')
        .and_then(|rest| rest.strip_suffix('}'))
    {
        return Ok(Part::Arithmetic(nested_parts(
            expression,
            roles,
            depth + 1,
        )?));
    }
    let (name, rest) = inner.split_at(name_length(inner));
    let otherwise = match (rest.strip_prefix(":-"), rest.strip_prefix(":?")) {
        _ if name.is_empty() => None,
        (Some(default), _) => Some(Otherwise::Default(nested_parts(default, roles, depth + 1)?)),
        (_, Some(message)) => Some(Otherwise::Refuse(message)),
        _ => rest.is_empty().then_some(Otherwise::Nothing),
    };
    otherwise
        .map(|otherwise| Part::Variable(name, otherwise))
        .ok_or_else(|| {
            ParseError::Malformed(format!(
                "${{{inner}}} is not ${{NAME}}, ${{NAME:-default}} or ${{NAME:?message}}; write \
                 $${{{inner}}} to pass it on as it is"
            ))
        })
}

/// Cuts `text` at the first of `separators` that is outside every `${…}`.
pub fn split_outside<'a, 's>(
    text: &'a str,
    separators: &[&'s str],
) -> Option<(&'a str, &'s str, &'a str)> {
    let mut skip_to = 0;
    for (index, _) in text.char_indices() {
        let rest = &text[index..];
        if index < skip_to {
            continue;
        } else if rest.starts_with("${") {
            skip_to = index + variable_length(rest)?;
        } else if let Some(separator) = separators.iter().find(|s| rest.starts_with(**s)) {
            return Some((&text[..index], separator, &rest[separator.len()..]));
        }
    }
    None
}

/// The placeholder that stands for a variable which only a running job has.
pub fn placeholder_for(variable: &str) -> Option<&str> {
    match variable {
        "SLURM_JOB_ID" | "SLURM_JOBID" => Some("job_id"),
        "SLURM_NODEID" | "NODE_RANK" => Some("node_rank"),
        "SLURM_NNODES" | "SLURM_JOB_NUM_NODES" => Some("nodes"),
        "SLURM_PROCID" | "RANK" => Some("rank"),
        "SLURM_LOCALID" | "LOCAL_RANK" => Some("local_rank"),
        "WORLD_SIZE" => Some("world_size"),
        "MASTER_ADDR" => Some("main_address"),
        "MASTER_PORT" => Some("main_port"),
        "HOSTNAME" => Some("host"),
        _ => Some(variable).filter(|name| is_field(name)),
    }
}
