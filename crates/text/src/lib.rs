//! Text as users read and type it, and as the operating system holds it.

pub mod arithmetic;
pub mod hostlist;
pub mod os;
mod parse_error;
mod table;

pub use os::{Word, from_os, to_os, to_path};
pub use parse_error::ParseError;
pub use table::table;

use std::cmp::Ordering;

use std::fmt::Write;

use std::time::Duration;

/// What a terminal would be left showing of a line, without colours or control characters.
pub fn visible(line: &[u8]) -> String {
    let line = decode(line);
    let shown = line
        .rsplit(['\r', '\n'])
        .map(|state| plain(state, "    "))
        .find(|state| !state.trim().is_empty());
    shown.unwrap_or_default()
}

/// Without escape sequences and control characters. Each tab becomes `tab`.
pub fn plain(text: &str, tab: &str) -> String {
    let mut plain = text.replace('\t', tab);
    // The parser is slow, and few lines need it.
    if plain.contains(char::is_control) {
        plain = strip_ansi_escapes::strip_str(plain).replace(char::is_control, "");
    }
    plain
}

/// The name that `typed` is most likely a slip for.
pub fn nearest<'a>(typed: &str, names: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    if typed.len() > 64 {
        return None;
    }
    let simple = |name: &str| name.to_ascii_lowercase().replace('-', "_");
    let typed = simple(typed);
    let scored = |name: &'a str| (strsim::damerau_levenshtein(&simple(name), &typed), name);
    let (distance, name) = names.into_iter().map(scored).min()?;
    (distance <= 1 + typed.len() / 5).then_some(name)
}

/// Whether `name` is one of `patterns`, in which a trailing `*` matches any ending.
pub fn matches_any<T: AsRef<str>>(patterns: &[T], name: &str) -> bool {
    patterns.iter().map(AsRef::as_ref).any(|pattern| {
        let start = pattern.strip_suffix('*');
        start.map_or(pattern == name, |start| name.starts_with(start))
    })
}

/// Folds numbers into `0-3,7`.
pub fn ranges(numbers: impl IntoIterator<Item = u32>) -> String {
    let mut numbers: Vec<u32> = numbers.into_iter().collect();
    numbers.sort_unstable();
    numbers.dedup();
    let mut text = String::new();
    for run in numbers.chunk_by(|a, b| a + 1 == *b) {
        let comma = if text.is_empty() { "" } else { "," };
        let _ = match run {
            [first, .., last] => write!(text, "{comma}{first}-{last}"),
            _ => write!(text, "{comma}{}", run[0]),
        };
    }
    text
}

/// `rank 3` or `ranks 0-2,5`.
pub fn numbered(noun: &str, numbers: impl IntoIterator<Item = u32>) -> String {
    let folded = ranges(numbers);
    let plural = if folded.contains([',', '-']) { "s" } else { "" };
    format!("{noun}{plural} {folded}")
}

/// `1 node` or `3 nodes`.
pub fn counted(count: impl TryInto<u64>, noun: &str) -> String {
    match count.try_into().unwrap_or(u64::MAX) {
        1 => format!("1 {noun}"),
        count => format!("{count} {noun}s"),
    }
}

/// Joins names, and cuts a list that is too long to read.
pub fn listed<T: AsRef<str>>(names: &[T]) -> String {
    const SHOWN: usize = 32;
    let shown: Vec<&str> = names.iter().take(SHOWN).map(AsRef::as_ref).collect();
    match names.len() - shown.len() {
        0 => shown.join(", "),
        more => format!("{} and {more} more", shown.join(", ")),
    }
}

pub fn duration(span: Duration) -> String {
    match span.as_secs() {
        0 => format!("{} ms", span.as_millis()),
        1..60 if span.subsec_millis() == 0 => format!("{} s", span.as_secs()),
        1..60 => format!("{:.1} s", span.as_secs_f64()),
        seconds @ 60..3600 => format!("{} min {} s", seconds / 60, seconds % 60),
        seconds => format!("{} h {} min", seconds / 3600, seconds % 3600 / 60),
    }
}

/// Reads `90`, `1.5s`, `10m`, `2h30m` or `250ms`. A bare number counts seconds.
pub fn parse_duration(text: &str) -> Result<Duration, ParseError> {
    // Longer spans would overflow the clocks that they are added to.
    const LONGEST: Duration = Duration::from_secs(10 * 365 * 86_400);
    let text = text.trim();
    let span = match text.parse::<f64>() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
        Err(_) => text
            .parse::<jiff::Span>()
            .and_then(|span| span.to_duration(jiff::SpanRelativeTo::days_are_24_hours()))
            .ok()
            .and_then(|span| span.try_into().ok()),
    };
    span.map(|span| span.min(LONGEST))
        .ok_or_else(|| ParseError::invalid(text, "a duration, such as 90, 30s, 10m or 2h"))
}

/// Orders names so that `n9` comes before `n10`, as torchrun orders its nodes.
pub fn natural_order(a: &str, b: &str) -> Ordering {
    fn chunks(name: &str) -> impl Iterator<Item = (bool, usize, &[u8])> {
        let same_class = |a: &u8, b: &u8| a.is_ascii_digit() == b.is_ascii_digit();
        name.as_bytes().chunk_by(same_class).map(|chunk| {
            if chunk[0].is_ascii_digit() {
                let digits = &chunk[chunk.iter().take_while(|digit| **digit == b'0').count()..];
                (false, digits.len(), digits)
            } else {
                (true, 0, chunk)
            }
        })
    }
    chunks(a).cmp(chunks(b)).then_with(|| a.cmp(b))
}

/// A word as a POSIX shell must see it to leave it alone.
pub fn shell_word(word: &str) -> String {
    let plain = |c: char| c.is_ascii_alphanumeric() || "_-+=:,./@%".contains(c);
    if !word.is_empty() && word.chars().all(plain) {
        word.into()
    } else {
        format!("'{}'", word.replace('\'', r"'\''"))
    }
}

pub fn shell_line(words: &[impl Word]) -> String {
    words
        .iter()
        .map(|word| shell_word(&from_os(word.to_word())))
        .collect::<Vec<_>>()
        .join(" ")
}

/// `512 MiB` or `79.6 GiB`.
pub fn size(bytes: u64) -> String {
    match bytes {
        0..0x10_0000 => format!("{} KiB", bytes >> 10),
        0x10_0000..0x4000_0000 => format!("{} MiB", bytes >> 20),
        _ => format!("{:.1} GiB", bytes as f64 / f64::from(1 << 30)),
    }
}

pub fn is_variable_name(name: &str) -> bool {
    !name.is_empty() && name_length(name) == name.len()
}

/// How much of the start of `text` is a variable's name.
pub fn name_length(text: &str) -> usize {
    if text.starts_with(|c: char| c.is_ascii_digit()) {
        return 0;
    }
    text.find(|c: char| !c.is_ascii_alphanumeric() && c != '_')
        .unwrap_or(text.len())
}

/// Bytes from a program or a file as text. A byte-order mark says which encoding they have.
pub fn decode(bytes: &[u8]) -> std::borrow::Cow<'_, str> {
    encoding_rs::UTF_8.decode(bytes).0
}

/// An error followed by each error that caused it.
pub fn with_causes(error: &dyn std::error::Error) -> String {
    let causes = std::iter::successors(Some(error), |error| error.source());
    causes
        .map(ToString::to_string)
        .collect::<Vec<_>>()
        .join(": ")
}

/// Puts `prefix` at the start of a message, but after its `error:` or `warning:`.
pub fn after_level(message: &str, prefix: &str) -> String {
    let level = ["error: ", "warning: "]
        .into_iter()
        .find(|level| message.starts_with(level))
        .unwrap_or_default();
    format!("{level}{prefix}{}", &message[level.len()..])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_fold() {
        assert_eq!(ranges([7, 0, 1, 2, 2, 9, 10]), "0-2,7,9-10");
        assert_eq!(numbered("rank", [3]), "rank 3");
        assert_eq!(numbered("rank", [3, 4]), "ranks 3-4");
    }

    #[test]
    fn durations_parse() {
        for (text, millis) in [
            ("90", 90_000),
            ("1.5s", 1500),
            ("10m", 600_000),
            ("250ms", 250),
        ] {
            assert_eq!(parse_duration(text), Ok(Duration::from_millis(millis)));
        }
        for text in ["", "-1", "-1s", "nan", "inf", "soon"] {
            assert!(parse_duration(text).is_err(), "{text}");
        }
    }

    #[test]
    fn names_sort_naturally() {
        let mut names = ["n10", "n9", "n09", "10.0.0.12", "m", "10.0.0.2"];
        names.sort_by(|a, b| natural_order(a, b));
        assert_eq!(names, ["10.0.0.2", "10.0.0.12", "m", "n09", "n9", "n10"]);
    }
}
