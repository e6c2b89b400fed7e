//! Works `${{ … }}` out, as far as is known before the job runs.

use super::Reader;
use super::settings::Reported;
use crate::file::fill::{Otherwise, Part};
use crate::yaml::Place;
use rankrun_model::spec::template::{ARITHMETIC, NUMERIC};
use rankrun_model::spec::{Piece, Template};
use rankrun_text::arithmetic::{self, ArithmeticError};

impl Reader<'_> {
    /// A number, or a placeholder where the expression holds any.
    pub(super) fn arithmetic(
        &mut self,
        parts: &[Part],
        place: &Place,
    ) -> Result<Template, Reported> {
        let mut tokens = Vec::new();
        for part in parts {
            let Part::Text(text) = part else {
                tokens.push(self.number(part, place)?);
                continue;
            };
            for token in arithmetic::tokens(text) {
                let is_setting = self.given.contains_key(token)
                    || self.declared.iter().any(|entry| entry.key == token);
                tokens.push(
                    if arithmetic::is_name(token) && (is_setting || !NUMERIC.contains(&token)) {
                        self.number(&Part::Variable(token, Otherwise::Nothing), place)?
                    } else {
                        token.into()
                    },
                );
            }
        }
        let (expression, mut waits) = (tokens.join(" "), false);
        // Any value of a placeholder shows a fault in the syntax.
        let outcome = arithmetic::evaluate(&expression, |_| {
            waits = true;
            Some(1)
        });
        match outcome {
            Ok(_) | Err(ArithmeticError::DivisionByZero) if waits => {
                Ok(Template::field(&format!("{ARITHMETIC}{expression}")))
            }
            Ok(number) => Ok(Template::text(number.to_string())),
            Err(why) => {
                Err(self.refuse(place, format!("{expression} cannot be worked out: {why}")))
            }
        }
    }

    /// One operand, which must be a whole number or stand for one.
    fn number(&mut self, part: &Part, place: &Place) -> Result<String, Reported> {
        let value = self.fill_parts(std::slice::from_ref(part), place)?.template;
        match &value.0[..] {
            [Piece::Text(text)] if let Ok(number) = text.trim().parse::<i64>() => {
                Ok(number.to_string())
            }
            [Piece::Field { field }] if NUMERIC.contains(&field.as_str()) => Ok(field.clone()),
            [Piece::Field { field }] if let Some(inner) = field.strip_prefix(ARITHMETIC) => {
                Ok(format!("({inner})"))
            }
            _ => {
                let name = if let Part::Variable(name, _) = part {
                    name
                } else {
                    "a part of it"
                };
                Err(self.refuse(
                    place,
                    format!(
                        "arithmetic needs whole numbers, but {name} is {:?}",
                        value.to_string()
                    ),
                ))
            }
        }
    }
}
