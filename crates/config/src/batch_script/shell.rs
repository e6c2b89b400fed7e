//! Cuts a shell script into its top-level statements, and simple commands into words. Nothing is run.

use rankrun_text::{is_variable_name, name_length};

/// Deeper quoting is taken for text.
const DEEPEST: usize = 32;

#[derive(Clone, Debug, PartialEq)]
pub enum Piece {
    Text(String),
    /// The name may also be a digit or `@`.
    Variable {
        name: String,
        default: Option<Word>,
        is_quoted: bool,
    },
    Arithmetic(String),
    /// Shell source whose value only a shell can know.
    Computed(String),
    Array(Vec<Word>),
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Word(pub Vec<Piece>);

impl Word {
    pub fn text(text: &str) -> Self {
        Self(vec![Piece::Text(text.into())])
    }

    pub fn push(&mut self, piece: Piece) {
        match (self.0.last_mut(), piece) {
            (Some(Piece::Text(last)), Piece::Text(text)) => *last += &text,
            (_, piece) => self.0.push(piece),
        }
    }

    /// The text up to its first variable.
    pub fn start(&self) -> &str {
        if let Some(Piece::Text(text)) = self.0.first() {
            text
        } else {
            ""
        }
    }

    /// The text after its last variable and its last slash.
    pub fn file_name(&self) -> &str {
        if let Some(Piece::Text(text)) = self.0.last() {
            text.rsplit('/').next().unwrap_or(text)
        } else {
            ""
        }
    }

    pub fn is(&self, text: &str) -> bool {
        self.0.len() == 1 && self.start() == text
    }

    /// Cuts it at an `=` in its starting text.
    pub fn split_at_equals(&self) -> Option<(&str, Self)> {
        let (name, rest) = self.start().split_once('=')?;
        let first = (!rest.is_empty()).then(|| Piece::Text(rest.into()));
        Some((
            name,
            Self(
                first
                    .into_iter()
                    .chain(self.0[1..].iter().cloned())
                    .collect(),
            ),
        ))
    }

    /// `NAME+=VALUE` is given as `NAME=${NAME}VALUE`.
    pub fn assignment(&self) -> Option<(&str, Self)> {
        let (left, mut value) = self.split_at_equals()?;
        let name =
            Some(left.strip_suffix('+').unwrap_or(left)).filter(|name| is_variable_name(name))?;
        if name != left {
            value.0.insert(
                0,
                Piece::Variable {
                    name: name.into(),
                    default: None,
                    is_quoted: false,
                },
            );
        }
        Some((name, value))
    }

    /// What a second shell would read, if this word were its script.
    pub fn as_script(&self) -> String {
        let show = |piece: &Piece| match piece {
            Piece::Text(text) | Piece::Computed(text) => text.clone(),
            Piece::Variable {
                name,
                default: None,
                ..
            } => format!("${{{name}}}"),
            Piece::Variable {
                name,
                default: Some(default),
                ..
            } => format!("${{{name}:-{}}}", default.as_script()),
            Piece::Arithmetic(expression) => format!("$(({expression}))"),
            Piece::Array(words) => words
                .iter()
                .map(|word| format!(" \"{}\" ", word.as_script()))
                .collect(),
        };
        self.0.iter().map(show).collect()
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Statement {
    /// Counted from 1.
    pub line: usize,
    pub text: String,
    /// Of its first command, without redirections. A compound statement has none.
    pub words: Vec<Word>,
    /// It is one command, with no pipe, redirection or condition.
    pub is_plain: bool,
}

struct Lexer<'a> {
    rest: &'a str,
    depth: usize,
}

impl<'a> Lexer<'a> {
    fn take(&mut self, length: usize) -> &'a str {
        let taken;
        (taken, self.rest) = self.rest.split_at(self.rest.ceil_char_boundary(length));
        taken
    }

    fn eat(&mut self, start: &str) -> bool {
        self.rest.starts_with(start) && !self.take(start.len()).is_empty()
    }

    /// Gives what comes before `end`, and passes over that too.
    fn until(&mut self, end: char) -> &'a str {
        let taken = self.take(self.rest.find(end).unwrap_or(self.rest.len()));
        self.take(1);
        taken
    }

    /// As [`Self::until`], where brackets nest and may be quoted.
    fn balanced(&mut self, open: char, close: char) -> &'a str {
        let (mut depth, mut quote, mut is_escaped) = (0, None, false);
        let ends = |c: char| {
            match (c, quote) {
                _ if std::mem::take(&mut is_escaped) => {}
                ('\\', None | Some('"')) => is_escaped = true,
                ('\'' | '"', None) => quote = Some(c),
                (_, Some(_)) => quote = quote.filter(|quote| *quote != c),
                _ => depth += i32::from(c == open) - i32::from(c == close),
            }
            depth < 0
        };
        let taken = self.take(self.rest.find(ends).unwrap_or(self.rest.len()));
        self.take(1);
        taken
    }

    fn inner(&self, rest: &'a str) -> Self {
        Self {
            rest,
            depth: self.depth + 1,
        }
    }

    /// What follows a `$`.
    fn expansion(&mut self, is_quoted: bool) -> Piece {
        let variable = |name: &str, default| Piece::Variable {
            name: name.replace('*', "@"),
            default,
            is_quoted,
        };
        let length = |text: &str| {
            name_length(text).max(
                text.starts_with(|c: char| c.is_ascii_digit() || "@*".contains(c))
                    .into(),
            )
        };
        if self.eat("(") {
            let inner = self.balanced('(', ')');
            inner
                .strip_prefix('(')
                .and_then(|rest| rest.strip_suffix(')'))
                .map_or(Piece::Computed(format!("$({inner})")), |expression| {
                    Piece::Arithmetic(expression.into())
                })
        } else if self.eat("{") {
            let inner = self.balanced('{', '}');
            let (name, rest) = inner.split_at(length(inner));
            match [":-", ":=", "-"]
                .iter()
                .find_map(|operator| rest.strip_prefix(operator))
            {
                _ if name.is_empty() || self.depth > DEEPEST => {
                    Piece::Computed(format!("${{{inner}}}"))
                }
                Some(default) => variable(name, Some(self.inner(default).word(""))),
                None if ["", "[@]", "[*]"].contains(&rest) || rest.starts_with(":?") => {
                    variable(name, None)
                }
                None => Piece::Computed(format!("${{{inner}}}")),
            }
        } else if self.rest.starts_with(['$', '?', '!', '#']) {
            Piece::Computed(format!("${}", self.take(1)))
        } else {
            match self.take(length(self.rest)) {
                "" => Piece::Text("$".into()),
                name => variable(name, None),
            }
        }
    }

    fn word(&mut self, ends: &str) -> Word {
        let (mut word, mut is_quoted) = (Word::default(), false);
        while let Some(c) = self.rest.chars().next() {
            if c == '('
                && !is_quoted
                && self.depth < DEEPEST
                && word.assignment().is_some()
                && word.0.len() == 1
                && word.start().ends_with('=')
            {
                self.take(1);
                let inner = self.balanced('(', ')');
                word.push(Piece::Array(
                    self.inner(inner)
                        .tokens()
                        .into_iter()
                        .filter_map(|(token, _)| token.into_word())
                        .collect(),
                ));
                continue;
            } else if !is_quoted && ends.contains(c) {
                break;
            }
            let piece = match (self.take(1), is_quoted) {
                ("\"", _) => {
                    is_quoted = !is_quoted;
                    Piece::Text(String::new())
                }
                ("'", false) => Piece::Text(self.until('\'').into()),
                ("\\", _) => match self.take(1) {
                    "\n" => continue,
                    next if is_quoted && !"$`\"\\".contains(next) => {
                        Piece::Text(format!("\\{next}"))
                    }
                    next => Piece::Text(next.into()),
                },
                ("$", _) => self.expansion(is_quoted),
                ("`", _) => Piece::Computed(format!("$({})", self.until('`'))),
                ("~", false)
                    if (word.0.is_empty() || word.as_script().ends_with(['=', ':']))
                        && self
                            .rest
                            .chars()
                            .next()
                            .is_none_or(|next| next == '/' || ends.contains(next)) =>
                {
                    Piece::Variable {
                        name: "HOME".into(),
                        default: None,
                        is_quoted: true,
                    }
                }
                (text, _) => Piece::Text(text.into()),
            };
            word.push(piece);
        }
        word.0.retain(|piece| *piece != Piece::Text(String::new()));
        word
    }

    /// Each with the length of the text that is left after it.
    fn tokens(mut self) -> Vec<(Token, usize)> {
        const OPERATORS: [&str; 18] = [
            "<<<", "<<-", "&>>", "&&", "||", ";;", "<<", ">>", ">&", "&>", "\n", ";", "&", "|",
            "(", ")", "<", ">",
        ];
        let (mut tokens, mut here_documents) = (Vec::<(Token, usize)>::new(), Vec::new());
        while !self.rest.is_empty() {
            if self.eat(" ") || self.eat("\t") || self.eat("\\\n") {
                continue;
            } else if self.rest.starts_with('#') {
                self.take(self.rest.find('\n').unwrap_or(self.rest.len()));
                continue;
            } else if self.rest.starts_with(['1', '2']) && self.rest[1..].starts_with('>') {
                self.take(1);
            }
            let token = match OPERATORS.into_iter().find(|operator| self.eat(operator)) {
                Some(operator) => Token::Operator(operator),
                None => Token::Word(self.word(" \t\n;&|()<>")),
            };
            if let (Some((Token::Operator("<<" | "<<-"), _)), Token::Word(end)) =
                (tokens.last(), &token)
            {
                here_documents.push(end.as_script());
            } else if token == Token::Operator("\n") {
                for end in here_documents.drain(..) {
                    while !self.rest.is_empty() && self.until('\n').trim_start() != end {}
                }
            }
            tokens.push((token, self.rest.len()));
        }
        tokens
    }
}

#[derive(Clone, Debug, PartialEq)]
enum Token {
    Word(Word),
    Operator(&'static str),
}

impl Token {
    fn into_word(self) -> Option<Word> {
        if let Self::Word(word) = self {
            Some(word)
        } else {
            None
        }
    }

    fn is(&self, texts: &[&str]) -> bool {
        texts.iter().any(|text| match self {
            Self::Word(word) => word.is(text),
            Self::Operator(operator) => operator == text,
        })
    }
}

const OPENERS: [&str; 8] = ["if", "for", "while", "until", "select", "case", "{", "("];

fn statement(line: usize, text: &str, tokens: &[Token]) -> Statement {
    let is_compound = tokens[0].is(&OPENERS)
        || tokens[0].is(&["function"])
        || tokens.get(1).is_some_and(|second| second.is(&["("]));
    let first = tokens
        .iter()
        .cloned()
        .map_while(Token::into_word)
        .filter(|_| !is_compound);
    let words: Vec<_> = first.collect();
    Statement {
        line,
        text: text.trim().trim_end_matches([';', ' ']).into(),
        is_plain: words.len() == tokens.len(),
        words,
    }
}

/// `A && B` counts as two, unless it is a condition.
pub fn statements(script: &str) -> Vec<Statement> {
    let (mut found, mut tokens, mut open) = (Vec::new(), Vec::<Token>::new(), Vec::new());
    let (mut start, mut line, mut counted, mut before) = (0, 1, 0, 0);
    let all = Lexer {
        rest: script,
        depth: 0,
    }
    .tokens()
    .into_iter()
    .chain([(Token::Operator(";"), 0)]);
    for (token, left) in all {
        let (end, is_last) = (
            script.len() - left,
            left == 0 && token == Token::Operator(";"),
        );
        if tokens.is_empty() {
            start = end.min(
                script.len()
                    - script[before..]
                        .trim_start_matches([' ', '\t', '\\', '\n'])
                        .len(),
            );
        }
        let starts_command = tokens.last().is_none_or(|last| {
            matches!(last, Token::Operator(_)) || last.is(&["then", "do", "else", "{", "!"])
        });
        let is_in_case = open.last() == Some(&true);
        if token.is(&["(", ")"]) && is_in_case {
        } else if token.is(&["{", "("]) || starts_command && token.is(&OPENERS) {
            open.push(token.is(&["case"]));
        } else if token.is(&[")"]) || starts_command && token.is(&["fi", "done", "esac", "}"]) {
            open.pop();
        }
        let goes_on = tokens
            .last()
            .is_some_and(|last| last.is(&["|", "&&", "||"]))
            || matches!(
                &tokens[..],
                [Token::Word(_), Token::Operator("("), Token::Operator(")")]
            );
        let is_condition = || {
            tokens
                .first()
                .is_some_and(|first| first.is(&["[", "[[", "test", "("]))
                || script[end..]
                    .lines()
                    .next()
                    .is_some_and(|rest| rest.contains("||"))
        };
        let ends = matches!(token, Token::Operator("\n" | ";" | "&")) && !goes_on
            || token == Token::Operator("&&") && !is_condition();
        if !(is_last || ends && open.is_empty()) {
            tokens.push(token);
        } else if !tokens.is_empty() {
            (line, counted) = (line + script[counted..start].matches('\n').count(), start);
            let has_here_document = tokens.iter().any(|token| token.is(&["<<", "<<-"]));
            tokens.extend(Some(token).filter(|token| token.is(&["&"])));
            found.push(statement(
                line,
                &script[start..if has_here_document || tokens[tokens.len() - 1].is(&["&"]) {
                    end
                } else {
                    before
                }],
                &tokens,
            ));
            tokens.clear();
        }
        before = end;
    }
    found
}

/// The words of a text, as a shell would cut it.
pub fn words(text: &str) -> Vec<Word> {
    Lexer {
        rest: text,
        depth: 0,
    }
    .tokens()
    .into_iter()
    .map(|(token, _)| token)
    .filter(|token| !token.is(&["\n"]))
    .map_while(Token::into_word)
    .collect()
}

/// The words of each command in a text, also inside conditions and loops.
pub fn commands(text: &str) -> Vec<Vec<Word>> {
    let tokens: Vec<_> = Lexer {
        rest: text,
        depth: 0,
    }
    .tokens()
    .into_iter()
    .map(|(token, _)| token)
    .collect();
    let commands = tokens.split(|token| matches!(token, Token::Operator(_)));
    commands
        .map(|command| {
            command
                .iter()
                .skip_while(|token| token.is(&["then", "else", "do", "{"]))
                .cloned()
                .filter_map(Token::into_word)
                .collect()
        })
        .collect()
}

/// The variables that a text may read.
pub fn names_read(text: &str) -> impl Iterator<Item = &str> {
    let after_dollars = text
        .split('$')
        .skip(1)
        .map(|after| after.trim_start_matches(['{', '#', '!']));
    let in_arithmetic = text.split("((").skip(1).flat_map(|after| {
        after
            .split("))")
            .next()
            .unwrap_or(after)
            .split(|c: char| !c.is_ascii_alphanumeric() && c != '_')
    });
    after_dollars
        .chain(in_arithmetic)
        .map(|after| &after[..name_length(after)])
        .filter(|name| !name.is_empty())
}

/// The variables that a text may set.
pub fn names_set(text: &str) -> impl Iterator<Item = &str> {
    let words = text
        .split([' ', '\t', '\n', ';', '(', ')'])
        .filter_map(|word| Some(word.split_once('=')?.0.trim_end_matches('+')));
    words.filter(|name| is_variable_name(name))
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    #[test]
    fn compound_statements_stay_whole() {
        let script = "# a\nA=1; cd x && python t.py \\\n  --a 'b c' 2>&1 | tee log # c\nif [ -d x ]; then\n  case $A in 1) echo fi;; esac\nfi\n\
                      cat <<E >f\n) if\nE\nf()\n{ g; }\n[ -d y ] && echo y\nB=(a \"b c\"\n d)";
        let found = statements(script);
        assert_eq!(
            Vec::from_iter(found.iter().map(|found| (found.line, found.words.len()))),
            [
                (2, 1),
                (2, 2),
                (2, 4),
                (4, 0),
                (7, 1),
                (10, 0),
                (12, 4),
                (13, 1)
            ]
        );
        assert_eq!(found[2].text, "python t.py \\\n  --a 'b c' 2>&1 | tee log");
        assert_eq!(found[4].text, "cat <<E >f\n) if\nE");
        assert_eq!(
            found[7].words[0].assignment().unwrap().1.0,
            [Piece::Array(["a", "b c", "d"].map(Word::text).into())]
        );
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn every_statement_is_a_part_of_the_script(script in "([ \n\\\\'\"`$(){};&|<>#=~é2a]|if |fi|case |<<a|:-){0,40}") {
            for found in statements(&script) {
                prop_assert!(script.contains(&found.text));
            }
        }

        #[test]
        fn quoted_words_come_back(typed in prop::collection::vec("[ -~é]{1,8}", 1..5)) {
            let line = typed.iter().map(|word| format!("'{}'", word.replace('\'', "'\\''"))).collect::<Vec<_>>().join(" ");
            prop_assert_eq!(words(&line).iter().map(Word::as_script).collect::<Vec<_>>(), typed);
        }
    }
}
