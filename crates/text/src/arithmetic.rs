//! Integer expressions with `+`, `-`, `*`, `/`, `%` and parentheses. Division rounds toward zero, as in a shell.

use crate::name_length;

const DEEPEST: usize = 64;

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum ArithmeticError {
    #[error("it divides by zero")]
    DivisionByZero,
    #[error("a number in it is too large")]
    Overflow,
    #[error("it nests past the limit of {DEEPEST} levels")]
    TooDeep,
    #[error("{0} is not a whole number")]
    NotANumber(String),
    #[error("it ends too early")]
    Unfinished,
    #[error("{0:?} is out of place; use whole numbers, names, + - * / % and parentheses")]
    Unexpected(String),
}

/// Names, numbers and single other characters.
pub fn tokens(mut rest: &str) -> impl Iterator<Item = &str> {
    std::iter::from_fn(move || {
        rest = rest.trim_start();
        let word = rest
            .find(|c: char| !c.is_ascii_alphanumeric() && c != '_' && c != '.')
            .unwrap_or(rest.len());
        let token;
        (token, rest) = rest.split_at(word.max(rest.chars().next()?.len_utf8()));
        Some(token)
    })
}

pub fn is_name(token: &str) -> bool {
    name_length(token) > 0
}

struct Parser<'a, I: Iterator<Item = &'a str>, F> {
    tokens: std::iter::Peekable<I>,
    value_of: F,
}

type Outcome = Result<i64, ArithmeticError>;

impl<'a, I: Iterator<Item = &'a str>, F: FnMut(&str) -> Option<i64>> Parser<'a, I, F> {
    fn sum(&mut self, depth: usize) -> Outcome {
        let mut sum = self.product(depth)?;
        while let Some(operator) = self.tokens.next_if(|token| ["+", "-"].contains(token)) {
            let next = self.product(depth)?;
            sum = if operator == "+" {
                sum.checked_add(next)
            } else {
                sum.checked_sub(next)
            }
            .ok_or(ArithmeticError::Overflow)?;
        }
        Ok(sum)
    }

    fn product(&mut self, depth: usize) -> Outcome {
        let mut product = self.operand(depth)?;
        while let Some(operator) = self.tokens.next_if(|token| ["*", "/", "%"].contains(token)) {
            product = match (operator, self.operand(depth)?) {
                ("*", next) => product.checked_mul(next),
                (_, 0) => return Err(ArithmeticError::DivisionByZero),
                ("/", next) => product.checked_div(next),
                (_, next) => product.checked_rem(next),
            }
            .ok_or(ArithmeticError::Overflow)?;
        }
        Ok(product)
    }

    fn operand(&mut self, depth: usize) -> Outcome {
        match self.tokens.next().ok_or(ArithmeticError::Unfinished)? {
            _ if depth > DEEPEST => Err(ArithmeticError::TooDeep),
            "-" => self
                .operand(depth + 1)?
                .checked_neg()
                .ok_or(ArithmeticError::Overflow),
            "(" => {
                let inner = self.sum(depth + 1)?;
                match self.tokens.next().ok_or(ArithmeticError::Unfinished)? {
                    ")" => Ok(inner),
                    other => Err(ArithmeticError::Unexpected(other.into())),
                }
            }
            name if is_name(name) => {
                (self.value_of)(name).ok_or_else(|| ArithmeticError::NotANumber(name.into()))
            }
            digits if digits.bytes().all(|byte| byte.is_ascii_digit()) => {
                digits.parse().map_err(|_| ArithmeticError::Overflow)
            }
            other => Err(ArithmeticError::Unexpected(other.into())),
        }
    }
}

pub fn evaluate(expression: &str, value_of: impl FnMut(&str) -> Option<i64>) -> Outcome {
    let mut parser = Parser {
        tokens: tokens(expression).peekable(),
        value_of,
    };
    let value = parser.sum(0)?;
    parser.tokens.next().map_or(Ok(value), |extra| {
        Err(ArithmeticError::Unexpected(extra.into()))
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    fn value(expression: &str) -> Outcome {
        evaluate(expression, |name| (name == "nodes").then_some(4))
    }

    #[test]
    fn faults_are_named() {
        assert_eq!(
            value("8 / (nodes - 4)"),
            Err(ArithmeticError::DivisionByZero)
        );
        assert_eq!(
            value("2 * gpus"),
            Err(ArithmeticError::NotANumber("gpus".into()))
        );
        assert_eq!(value("1.5"), Err(ArithmeticError::Unexpected("1.5".into())));
        assert_eq!(value("(2"), Err(ArithmeticError::Unfinished));
        assert_eq!(
            value("9223372036854775807 + 1"),
            Err(ArithmeticError::Overflow)
        );
        assert_eq!(value(&"(".repeat(100_000)), Err(ArithmeticError::TooDeep));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn precedence_is_the_usual_one(a in -99..99i64, b in -99..99i64, c in 1..99i64) {
            prop_assert_eq!(value(&format!("{a}-{b}*nodes/{c} - ({a} + {b})%{c}")), Ok(a - b * 4 / c - (a + b) % c));
        }

        #[test]
        fn no_text_makes_it_panic(text in "[-+*/%() 0-9a-zé.]{0,24}") {
            prop_assert_eq!(value(&format!("({text})")).ok().is_some() || value(&text).is_err(), true);
        }
    }
}
