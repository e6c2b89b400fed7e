//! `env_file`: lines of `NAME=value`. Nothing in them is run.

use super::problems::Problem;
use crate::yaml::{Place, Source};
use rankrun_model::Environment;
use rankrun_model::secrets::is_secret_name;
use rankrun_text::{is_variable_name, name_length};
use std::rc::Rc;

/// No value holds a NUL, so one can stand for a dollar sign that was quoted.
const QUOTED_DOLLAR: &str = "\0";
const LONGEST_VALUE: usize = 128 << 10;

struct Assignment<'a> {
    name: &'a str,
    value: String,
    is_quoted: bool,
}

/// With `variables`, those and the earlier lines are filled in. Otherwise shell syntax gets a warning.
pub fn parse(
    source: &Source,
    variables: Option<&Environment>,
    warnings: &mut Vec<Problem>,
) -> Result<Environment, Problem> {
    // The text stays out of the place, so that no token is shown with an error.
    let file = Rc::new(Source {
        name: source.name.clone(),
        text: String::new(),
    });
    let (mut values, mut rest, mut line) = (Environment::new(), source.text.as_str(), 1);
    while !rest.is_empty() {
        let place = Place {
            source: Rc::clone(&file),
            line,
            column: 1,
        };
        let (assignment, after) = take_line(rest).map_err(|why| Problem::new(&place, why))?;
        line += rest[..rest.len() - after.len()].matches('\n').count();
        rest = after;
        let Some(assignment) = assignment else {
            continue;
        };
        let value = match variables {
            Some(variables) => assignment
                .expanded(|name| values.get(name).or(variables.get(name)).cloned())
                .map_err(|why| Problem::new(&place, why))?,
            None => {
                warnings.extend(assignment.warning().map(|why| Problem::new(&place, why)));
                assignment.value
            }
        };
        values.insert(assignment.name.into(), value.replace(QUOTED_DOLLAR, "$"));
    }
    Ok(values)
}

impl Assignment<'_> {
    fn in_home(&self) -> Option<&str> {
        self.value
            .strip_prefix('~')
            .filter(|path| !self.is_quoted && (path.is_empty() || path.starts_with('/')))
    }

    fn warning(&self) -> Option<String> {
        // A password may well hold a dollar sign.
        let is_meant = !is_secret_name(self.name) || self.value.starts_with('$');
        let mut after_dollars = self.value.split('$').skip(1).filter(|_| is_meant);
        let name = self.name;
        if after_dollars.clone().any(|after| after.starts_with('(')) {
            Some(format!(
                "$(…) in {name} stays as it is, since no shell reads this file; use setup.source, or single quotes if it is text"
            ))
        } else if self.in_home().is_some()
            || after_dollars.any(|after| after.starts_with('{') || name_length(after) > 0)
        {
            Some(format!(
                "the $ or ~ in {name} stays as it is; write env_file: {{path: FILE, expand: true}} to fill it in, or use single quotes"
            ))
        } else {
            None
        }
    }

    fn expanded(&self, value_of: impl Fn(&str) -> Option<String>) -> Result<String, String> {
        let typed = self
            .in_home()
            .map_or(self.value.clone(), |path| format!("${{HOME}}{path}"));
        let (mut whole, mut rest) = (String::new(), typed.as_str());
        while let Some((before, after)) = rest.split_once('$') {
            whole += before;
            let (inner, tail) = match after.strip_prefix('{') {
                Some(braced) => braced.split_once('}').ok_or("a \"${\" is never closed")?,
                None if after.starts_with('(') => {
                    return Err("$(…) is never run in an env_file; use setup.source".into());
                }
                None => after.split_at(name_length(after)),
            };
            let (name, default) = inner
                .split_once(":-")
                .map_or((inner, None), |(name, default)| (name, Some(default)));
            whole += &match (
                value_of(name).filter(|value| !value.is_empty() || default.is_none()),
                default,
            ) {
                _ if inner.is_empty() => "$".into(),
                _ if !is_variable_name(name) || inner.contains('$') => {
                    return Err("only $NAME, ${NAME} and ${NAME:-default} are filled in".into());
                }
                (Some(value), _) => value,
                (None, Some(default)) => default.into(),
                // A line such as `A=/x:$A` must work where A is still unset.
                (None, None) if name == self.name => String::new(),
                (None, None) if is_secret_name(self.name) => {
                    return Err(format!(
                        "{} names a variable that is not set; use single quotes if its $ is text",
                        self.name
                    ));
                }
                (None, None) => {
                    return Err(format!(
                        "{name} is not set; set it, or write ${{{name}:-default}}"
                    ));
                }
            };
            if whole.len() > LONGEST_VALUE {
                return Err(format!(
                    "this grows past the limit of {} KiB",
                    LONGEST_VALUE >> 10
                ));
            }
            rest = tail;
        }
        Ok(whole + rest)
    }
}

fn first_line(text: &str) -> (&str, &str) {
    text.split_once('\n').unwrap_or((text, ""))
}

/// Reads one assignment, which may span lines inside quotes. Also gives what follows it.
fn take_line(text: &str) -> Result<(Option<Assignment<'_>>, &str), &'static str> {
    let is_blank = |line: &str| line.trim().is_empty() || line.trim_start().starts_with('#');
    let (line, rest) = first_line(text);
    if is_blank(line) {
        return Ok((None, rest));
    }
    let (left, right) = line.split_once('=').ok_or("this line is not NAME=value")?;
    let name = left.trim();
    let name = name.strip_prefix("export ").unwrap_or(name).trim();
    if !is_variable_name(name) {
        return Err("the name before \"=\" may hold only letters, digits and underscores");
    }
    let is_quoted = right.trim_start().starts_with(['"', '\'']);
    let (value, rest) = if is_quoted {
        let (value, after) = quoted(text[left.len() + 1..].trim_start())?;
        let (tail, rest) = first_line(after);
        if !is_blank(tail) {
            return Err("text follows the closing quote");
        }
        (value, rest)
    } else {
        let end = [" #", "\t#"].iter().filter_map(|c| right.find(c)).min();
        (right[..end.unwrap_or(right.len())].trim().into(), rest)
    };
    if text[..text.len() - rest.len()].contains('\0') || value.contains(char::REPLACEMENT_CHARACTER)
    {
        return Err("this value holds a NUL or bytes that are not UTF-8; save it as UTF-8");
    }
    Ok((
        Some(Assignment {
            name,
            value,
            is_quoted,
        }),
        rest,
    ))
}

fn quoted(text: &str) -> Result<(String, &str), &'static str> {
    let mut chars = text.chars();
    let quote = chars.next();
    let mut value = String::new();
    while let Some(c) = chars.next() {
        match c {
            _ if Some(c) == quote => return Ok((value, chars.as_str())),
            '$' if quote == Some('\'') => value += QUOTED_DOLLAR,
            '\\' if quote == Some('"') => match chars.next() {
                Some('n') => value.push('\n'),
                Some('$') => value += QUOTED_DOLLAR,
                Some(c @ ('"' | '\\')) => value.push(c),
                other => value.extend(std::iter::once('\\').chain(other)),
            },
            _ => value.push(c),
        }
    }
    Err("the quote is never closed")
}
