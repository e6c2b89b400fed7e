//! Step, loss and step time in a line of a program's output.

use rankrun_model::spec::metrics::Pattern;
use regex::Regex;
use serde::Deserialize;
use std::sync::{LazyLock, OnceLock};

const NUMBER: &str =
    r"[-+]?(?:(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?|[nN]a[nN]|NAN|[iI]nf|INF)";
/// Words before a progress bar that is not training's.
const OTHER_BARS: [&str; 14] = [
    "load", "fetch", "resolv", "generat", "map", "filter", "tokeniz", "saving", "writing", "eval",
    "valid", "sanity", "test", "predict",
];

/// What a program said of one step.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct StepReport {
    pub step: Option<u64>,
    pub total: Option<u64>,
    /// The epoch that it names. Its steps may count within that.
    pub epoch: Option<u64>,
    pub loss: Option<f64>,
    /// For one step.
    pub seconds: Option<f64>,
    /// A progress bar said it. A program may have several, which their totals tell apart.
    pub is_bar: bool,
}

fn built_in(text: &str) -> Pattern {
    Pattern(Regex::new(&text.replace("NUMBER", NUMBER)).expect("the built-in patterns are tested"))
}

/// `None` unless the line has a step or a loss.
pub fn read(pattern: &Pattern, line: &str) -> Option<StepReport> {
    read_any(pattern, line).filter(|report| report.step.is_some() || report.loss.is_some())
}

fn read_any(pattern: &Pattern, line: &str) -> Option<StepReport> {
    let found = pattern.0.captures(line)?;
    let text = |name| found.name(name).map(|part| part.as_str().trim());
    let count = |name| text(name)?.replace([',', '_'], "").parse().ok();
    let number = |name| text(name)?.parse::<f64>().ok();
    let per_second = || number("rate").map(|rate| 1.0 / rate);
    let seconds = number("seconds")
        .or(number("ms").map(|ms| ms / 1e3))
        .or_else(per_second);
    Some(StepReport {
        step: count("step"),
        total: count("total"),
        epoch: count("epoch"),
        loss: number("loss"),
        seconds: seconds.filter(|seconds| seconds.is_finite() && *seconds > 0.0),
        is_bar: false,
    })
}

/// One trainer's lines. The loss and the step time are looked for in the usual spellings too.
#[derive(Deserialize)]
struct Format {
    /// Only a line that holds this is matched.
    needs: String,
    pattern: String,
    #[serde(skip)]
    compiled: OnceLock<Pattern>,
}

static FORMATS: LazyLock<Vec<Format>> = LazyLock::new(|| {
    serde_json::from_str(include_str!("../step_formats.json")).expect("the tests read this table")
});
static GLOBAL_STEP: LazyLock<Pattern> = LazyLock::new(|| {
    built_in(r#"[gG]lobal[_ ][sS]tep['"]?[ :=]+(?<step>[0-9]+)(?: ?/ ?(?<total>[0-9]+))?"#)
});
static EPOCH: LazyLock<Pattern> =
    LazyLock::new(|| built_in(r#"[eE]poch['"]?[ :=\[]*(?<epoch>[0-9]+)(?:[^0-9.]|$)"#));
static EVALUATION_LEAD: LazyLock<Pattern> = LazyLock::new(|| {
    built_in(
        r"(?:^|[ \[])(?:Test|Val|Valid|Validation|Eval|Evaluation)(?:[-: \]]|$).*\[ *[0-9]+/|\((?:val|test)\)",
    )
});
static STEP_TIME: LazyLock<Pattern> = LazyLock::new(|| {
    built_in(concat!(
        r"(?:per iteration \(ms\): |(?:^|[|,] *)(?:time|dt|iter time|step_avg|step time):? *| step_avg:)(?<ms>NUMBER)(?: ?ms| \|)",
        r"|(?:[|,)] +(?:[tT]ime|seconds|Batch ?[tT]ime|step_time|iter_time):| train_step_timing in s:|timing_s/step:| {2}[tT]ime:) *(?<seconds>NUMBER)s?(?:[, |]|$)",
    ))
});
static TQDM: LazyLock<Pattern> = LazyLock::new(|| {
    built_in(
        r"\| +(?<step>[0-9]+)/(?<total>[0-9]+) \[[0-9:]+<[0-9:?]+, +(?:(?<seconds>NUMBER)s/[a-z]+|(?<rate>NUMBER) ?[a-z]+/s|\?)",
    )
});
static STEP: LazyLock<Pattern> = LazyLock::new(|| {
    built_in(
        r#"(?:^|[^a-zA-Z_])(?:[sS]teps?|[iI]ter(?:ation|s)?|[bB]atch|[uU]pdate)['"]?[ :=\[]+(?<step>[0-9]+)(?: ?(?:/|of) ?(?<total>[0-9]+))?(?:[^0-9.]|\.[^0-9]|\.?$)"#,
    )
});
static LOSS: LazyLock<Pattern> = LazyLock::new(|| {
    built_in(
        r#"(?:^|[^a-zA-Z_/]|train[_/][a-zA-Z]*|(?:^|[^a-zA-Z_/])(?:lm|total)_)[lL]oss(?:_step|_objective)?['"]?[ :=]+['"]?(?:tensor\()?(?<loss>NUMBER)(?:[^a-zA-Z]|$)"#,
    )
});

/// The loss that is being optimised, and not a validation loss, a best loss so far or one of its terms.
pub fn training_loss(line: &str) -> Option<f64> {
    const EVALUATION: [&str; 8] = [
        "val",
        "valid",
        "validation",
        "validating",
        "eval",
        "evaluation",
        "test",
        "testing",
    ];
    const OTHERS: [&str; 6] = ["best", "min", "lowest", "aux", "balancing", "z"];
    if !line.contains("oss") {
        return None;
    }
    let among =
        |list: &[&str], word: &str| list.iter().any(|known| known.eq_ignore_ascii_case(word));
    let value = |found: regex::Captures| {
        let number = found.name("loss")?;
        let before = &line[..number.start()];
        let mut words = before
            .split(|c: char| !c.is_ascii_alphabetic())
            .filter(|word| !word.is_empty());
        let is_evaluation = words.next().is_some_and(|first| among(&EVALUATION, first))
            && !before.contains("train");
        // The name runs back to the value before it.
        let name = before
            .rsplit(|c: char| c.is_ascii_digit() || "|,".contains(c))
            .next()?;
        let is_other = name
            .split(|c: char| !c.is_ascii_alphabetic())
            .any(|word| among(&EVALUATION, word) || among(&OTHERS, word));
        number
            .as_str()
            .parse()
            .ok()
            .filter(|_| !is_evaluation && !is_other)
    };
    LOSS.0.captures_iter(line).find_map(value)
}

fn is_evaluation(line: &str) -> bool {
    let lower = line.to_ascii_lowercase();
    let is_about = |words: &[&str]| words.iter().any(|word| lower.contains(word));
    let leads = EVALUATION_LEAD.0.is_match(line);
    leads
        || is_about(&[
            "val loss",
            "val_loss",
            "validation",
            "eval loss",
            "eval_loss",
            "test loss",
        ]) && training_loss(line).is_none()
}

/// Adds what most formats spell alike.
fn with_usual_fields(line: &str, report: StepReport) -> StepReport {
    let seconds = || read_any(&STEP_TIME, line).and_then(|timed| timed.seconds);
    StepReport {
        loss: report.loss.or_else(|| training_loss(line)),
        seconds: report.seconds.or_else(seconds),
        ..report
    }
}

fn epoch_in(text: &str) -> Option<u64> {
    text.contains("poch")
        .then(|| read_any(&EPOCH, text)?.epoch)?
}

/// Reads the formats in `step_formats.json`, tqdm's bars, and the usual `step 7 loss 2.5`. A pattern
/// is compiled only when a line may need it.
pub fn read_built_in(line: &str) -> Option<StepReport> {
    // A line may begin with a bar that the program has not ended.
    if let Some((title, rest)) = line.split_once("%|")
        && !rest.contains("{'loss':")
    {
        let lower = title.to_ascii_lowercase();
        let bar = read(&TQDM, line).filter(|_| {
            // Hugging Face's datasets count examples, under any title.
            let prepares_data = rest.contains(" examples/s") || rest.contains("s/ examples");
            !prepares_data
                && (!OTHER_BARS.iter().any(|word| lower.contains(word)) || lower.contains("train"))
        })?;
        return Some(StepReport {
            loss: training_loss(line),
            epoch: epoch_in(title),
            is_bar: true,
            ..bar
        });
    }
    let mut formats = FORMATS.iter().filter(|format| line.contains(&format.needs));
    if let Some(report) = formats.find_map(|format| {
        read(
            format.compiled.get_or_init(|| built_in(&format.pattern)),
            line,
        )
    }) {
        return (!is_evaluation(line) || line.contains("train"))
            .then(|| with_usual_fields(line, report));
    }
    let start = line
        .trim_start()
        .chars()
        .take(5)
        .collect::<String>()
        .to_ascii_lowercase();
    let leads_with_step = ["step ", "step=", "step:", "iter "].contains(&start.as_str());
    if !(leads_with_step || line.contains("oss")) || is_evaluation(line) {
        return None;
    }
    let mut report = with_usual_fields(line, read(&GLOBAL_STEP, line).unwrap_or_default());
    if report.step.is_none() {
        let own = read(&STEP, line)?;
        (report.step, report.total, report.epoch) = (own.step, own.total, epoch_in(line));
    }
    // Some programs report only the terms of their loss.
    (leads_with_step
        || report.loss.is_some()
        || any_loss(line).is_some() && !line.contains("scale"))
    .then_some(report)
}

/// What follows `word` and its punctuation, in lower-case text.
fn values_of<'t>(text: &'t str, word: &'t str) -> impl Iterator<Item = &'t str> {
    let after = text.split(word).skip(1);
    after.map(|rest| rest.trim_start_matches([' ', ':', '=', '\'', '"', '[', '#']))
}

/// For the restart policy, which takes any counter for progress: the step that
/// a line such as `step=12`, `iteration 12/90` or a progress bar reports.
pub fn any_step(line: &str) -> Option<u64> {
    let line = line.to_ascii_lowercase();
    let number = |text: &str| {
        text.split(|c: char| !c.is_ascii_digit())
            .next()?
            .parse()
            .ok()
    };
    let words = ["step", "iteration", "iter", "epoch", "batch"];
    let named = words
        .iter()
        .find_map(|word| values_of(&line, word).find_map(number));
    named.or_else(|| values_of(line.split_once("%|")?.1, "|").find_map(number))
}

/// A loss of any name.
pub fn any_loss(line: &str) -> Option<f64> {
    let line = line.to_ascii_lowercase();
    let judge = |value: &str| {
        let word = value
            .split(|c: char| !c.is_ascii_alphanumeric() && !"+-.".contains(c))
            .next()?;
        word.parse::<f64>().ok()
    };
    values_of(&line, "loss").find_map(judge)
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    fn shown(line: &str) -> String {
        let Some(StepReport {
            step,
            total,
            loss,
            seconds,
            ..
        }) = read_built_in(line)
        else {
            return "nothing".into();
        };
        let numbers = [
            step.map(|n| n as f64),
            total.map(|n| n as f64),
            loss,
            seconds,
        ];
        numbers
            .map(|number| number.map_or("-".into(), |number| number.to_string()))
            .join(" ")
    }

    #[test]
    fn the_lines_of_common_trainers() {
        for (line, expected) in [
            (
                " [2025-01-02 03:04:05] iteration       10/     500 | consumed samples: 320 | elapsed time per iteration (ms): 250.0 | lm loss: 1.050000E+01 | loss scale: 1.0 |",
                "10 500 10.5 0.25",
            ),
            (
                " iteration 11/ 500 | elapsed time per iteration (ms): 500.0 | loss scale: 4.0 |",
                "11 500 - 0.5",
            ),
            (
                " validation loss at iteration 10 | lm loss value: 9.1E+00 |",
                "nothing",
            ),
            ("{'loss': 2.5, 'grad_norm': 1.0, 'epoch': 0.1}", "- - 2.5 -"),
            ("{'loss': 'nan', 'grad_norm': 'nan'}", "- - NaN -"),
            (
                "{'eval_loss': 2.5, 'eval_steps_per_second': 3.0}",
                "nothing",
            ),
            (
                " 12%|█▏        | 12/100 [00:03<00:22,  4.00it/s]",
                "12 100 - 0.25",
            ),
            (
                "Epoch 1:  50%|██| 5/10 [00:10<00:10,  2.00s/it, v_num=0, train_loss=0.5]",
                "5 10 0.5 2",
            ),
            (
                "Loading checkpoint shards: 100%|██| 2/2 [00:01<00:00,  1.5it/s]",
                "nothing",
            ),
            ("[rank0] step: 7/20  loss: 1e-3", "7 20 0.001 -"),
            ("iter 30: loss 2.25, time 20ms", "30 - 2.25 0.02"),
            ("step 40: train loss 2.5, val loss 3.0", "40 - 2.5 -"),
            ("step 3 loss information follows", "3 - - -"),
            ("resumed from step 20", "nothing"),
            ("Epoch(val) [3][10/50]  loss: 0.5", "nothing"),
            (
                "Test:  [3/40]  eta: 0:00:09  loss: 18.1 (65.8)  time: 0.09",
                "nothing",
            ),
            ("step:10/20 val_loss:1.39 step_avg:25.03ms", "nothing"),
            ("Iters: 10/20 || Lr: 0.01 || Task Loss: 6.5", "10 20 6.5 -"),
            (
                "[train_inner][INFO] - epoch 001: loss=0.25, num_updates=62, lr=4e-06",
                "62 - 0.25 -",
            ),
            (
                "3epoch:train:1-100batch: iter_time=0.01, loss=4.5",
                "100 - 4.5 -",
            ),
            (" 5/10 ━━━━ 2s 250ms/step - loss: 0.5", "5 10 0.5 0.25"),
            ("[batch=7/100]:", "7 100 - -"),
            ("\t Train loss/train/total: 2.5", "- - 2.5 -"),
        ] {
            assert_eq!(shown(line), expected, "{line}");
        }
    }

    #[test]
    fn a_users_pattern_must_name_what_it_finds() {
        let pattern: Pattern = r"update (?<step>[\d,]+) took (?<ms>\S+)".parse().unwrap();
        let report = read(&pattern, "update 1,200 took 50").unwrap();
        assert_eq!((report.step, report.seconds), (Some(1200), Some(0.05)));
        for wrong in [r"step (\d+)", r"(?<step>\d+) (?<los>\d+)", "(?<step>"] {
            assert!(wrong.parse::<Pattern>().is_err(), "{wrong}");
        }
    }

    #[test]
    fn steps_and_losses_in_the_usual_forms() {
        for (line, number, finite) in [
            ("attempt=1 step=3 loss=18.0", Some(3), Some(true)),
            (
                " iteration      50/  900 | lm loss: NaN | loss scale: 1.0",
                Some(50),
                Some(false),
            ),
            ("{'loss': inf, 'grad_norm': 2}", None, Some(false)),
            (" 12%|██    | 61/500 [00:03<00:20]", Some(61), None),
            ("optimizer.step() loss information", None, None),
        ] {
            assert_eq!(
                (any_step(line), any_loss(line).map(f64::is_finite)),
                (number, finite),
                "{line}"
            );
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn any_printed_loss_is_read_back(step: u32, loss: f32, before in "([é█0-9\\[\\]]{0,8} )?") {
            for shown in [format!("{loss}"), format!("{loss:E}")] {
                let report = read_built_in(&format!("{before}step={step} loss={shown}")).unwrap();
                prop_assert_eq!((report.step, report.loss.map(|read| read as f32)), (Some(step.into()), Some(loss)));
            }
        }
    }
}
