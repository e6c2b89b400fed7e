//! Values that both flags and job files give.

use rankrun_text::ParseError;
use std::time::Duration;

/// A duration that is more than none.
pub(crate) fn positive_duration(text: &str) -> Result<Duration, ParseError> {
    let span = rankrun_text::parse_duration(text)?;
    if span.is_zero() {
        Err(ParseError::Unsupported(
            "it must be longer than 0; leave it out for none".into(),
        ))
    } else {
        Ok(span)
    }
}

/// Python modules to import ahead, or `auto`. `none` gives no module.
pub(crate) fn module_list(list: &str) -> Result<Vec<String>, ParseError> {
    let is_module = |name: &str| {
        name.split('.')
            .all(|part| !part.is_empty() && part.chars().all(|c| c.is_alphanumeric() || c == '_'))
    };
    let names = list
        .split(',')
        .map(str::trim)
        .filter(|name| !["", "none", "false"].contains(name));
    names
        .map(|name| match name {
            "true" => Ok("auto".into()),
            _ if is_module(name) => Ok(name.into()),
            _ => Err(ParseError::invalid(
                name,
                "a module's name; give names such as torch,transformers, or auto",
            )),
        })
        .collect()
}

pub(crate) fn webhook_url(url: &str) -> Result<String, ParseError> {
    let fits = ["http://", "https://"]
        .iter()
        .any(|scheme| url.starts_with(scheme))
        && !url.contains(char::is_whitespace);
    // The message must not hold the address, which is a secret.
    fits.then(|| url.into()).ok_or(ParseError::Malformed(
        "a webhook's address begins with https:// or http:// and has no spaces".into(),
    ))
}

pub fn count(text: &str) -> Result<u32, ParseError> {
    text.trim()
        .parse()
        .map_err(|_| ParseError::invalid(text, "a whole number of 0 or more"))
}

/// Sets `target` where there is a value.
pub(crate) fn set<T>(target: &mut T, value: Option<impl Into<T>>) {
    if let Some(value) = value {
        *target = value.into();
    }
}
