//! A plan, with what all ranks share said once.

use crate::plan::PlannedStep;
use crate::plan::preview::Preview;
use crate::plan::variables::{Row, Table};
use anyhow::Result;
use rankrun_model::RankPlan;
use rankrun_plan::LaunchMode;
use rankrun_text as text;
use std::collections::BTreeMap;
use std::io::{self, Write};

fn steps(steps: &[PlannedStep]) -> String {
    let mut out = String::new();
    for stage in steps.chunk_by(|a, b| a.stage == b.stage) {
        out += match stage[0].stage {
            "start" => "At the start:\n",
            "setup" => "Setup, on each node:\n",
            "once" => "Once, on the first node:\n",
            "before" => "Before each attempt, on each node:\n",
            "on_failure" => "After a failure, on each node:\n",
            _ => "At the end, on each node:\n",
        };
        out.extend(
            stage
                .iter()
                .map(|planned| format!("  {}\n", planned.step.replace('\n', "\n      "))),
        );
        out += "\n";
    }
    out
}

pub fn mode(mode: &LaunchMode) -> String {
    match mode {
        LaunchMode::Local => "on this machine".into(),
        LaunchMode::Allocated { size, .. } => format!("on {size} of the allocation"),
        LaunchMode::Ssh { size, .. } => format!("on {size} over ssh"),
        LaunchMode::Join(join_settings) => format!(
            "on {}, which meet at {}",
            join_settings.size,
            join_settings.address.with_port(join_settings.ports[0])
        ),
    }
}

fn write_variable(
    out: &mut impl Write,
    Row {
        name,
        value,
        origin,
    }: &Row,
) -> io::Result<()> {
    match value {
        Some(value) if value.starts_with('<') => writeln!(out, "  {name}={value}  # {origin}"),
        Some(value) => writeln!(out, "  {name}={}  # {origin}", text::shell_word(value)),
        None => writeln!(out, "  unset {name}  # {origin}"),
    }
}

fn write_command(out: &mut impl Write, rank: &RankPlan) -> io::Result<()> {
    writeln!(
        out,
        "  cd {}\n  {}",
        text::shell_line(&[rank.cwd.as_path()]),
        text::shell_line(&rank.argv)
    )
}

/// A row as a member of a JSON object, in the place of `member`.
fn set_member(member: &mut Vec<u8>, name: &str, value: Option<&String>) -> io::Result<()> {
    member.clear();
    serde_json::to_writer(&mut *member, name)?;
    member.push(b':');
    Ok(serde_json::to_writer(member, &value)?)
}

/// Each rank gets all its variables, of which only those that changed are turned into JSON again.
pub fn write_json(
    out: &mut impl Write,
    first_members: &str,
    planned: &[PlannedStep],
    preview: &Preview,
) -> Result<()> {
    const EMPTY: &str = r#""env":{},"origins":{}"#;
    let mut opening = format!(
        r#"{{{first_members},"steps":{},"ranks":["#,
        serde_json::to_string(planned)?
    );
    let (mut members, mut origins): (Vec<Vec<u8>>, _) = (Vec::new(), String::new());
    preview.each_rank(preview.rank_count(), |rank, Table { rows, changed, .. }| {
        if changed.is_none() {
            members.resize(rows.len(), Vec::new());
            let by_name: BTreeMap<_, _> = rows.iter().map(|row| (&row.name, &row.origin)).collect();
            origins = serde_json::to_string(&by_name)?;
        }
        for index in changed.clone().unwrap_or_else(|| (0..rows.len()).collect()) {
            set_member(
                &mut members[index],
                &rows[index].name,
                rows[index].value.as_ref(),
            )?;
        }
        // A quote inside a JSON string is escaped, so only the keys themselves can match.
        let json = serde_json::to_string(rank)?;
        let (head, tail) = json.split_once(EMPTY).ok_or(io::ErrorKind::InvalidData)?;
        write!(out, r#"{opening}{head}"env":{{"#)?;
        for (index, member) in members.iter().enumerate() {
            out.write_all(if index == 0 { b"" } else { b"," })?;
            out.write_all(member)?;
        }
        opening.replace_range(.., ",");
        write!(out, r#"}},"origins":{origins}{tail}"#)
    })?;
    Ok(writeln!(out, "]}}")?)
}

fn find<'a>(rows: &'a [Row], name: &str) -> Option<&'a Row> {
    rows.get(
        rows.binary_search_by(|row| row.name.as_str().cmp(name))
            .ok()?,
    )
}

/// Writes what is each rank's own, while it learns what all ranks share.
#[derive(Default)]
struct Sections {
    text: Vec<u8>,
    /// The first rank, while all have its command.
    command: Option<RankPlan>,
    shared: Option<Vec<Row>>,
    is_own: Vec<bool>,
    /// The ranks, and their bytes of `text`, that were written before `shared` last shrank.
    stale: (u32, usize),
}

impl Sections {
    fn add(&mut self, rank: &RankPlan, Table { rows, changed, .. }: &Table) -> io::Result<()> {
        let shared = self.shared.get_or_insert_with(|| {
            self.command = Some(rank.clone());
            rows.clone()
        });
        let known = shared.len();
        if changed
            .as_ref()
            .is_none_or(|changed| changed.iter().any(|index| !self.is_own[*index]))
        {
            shared.retain(|row| find(rows, &row.name).is_some_and(|own| own.value == row.value));
            self.is_own = rows
                .iter()
                .map(|row| find(shared, &row.name).is_none())
                .collect();
        }
        let differs = |first: &mut RankPlan| (&rank.argv, &rank.cwd) != (&first.argv, &first.cwd);
        if self.command.take_if(differs).is_some() || shared.len() < known {
            self.stale = (rank.rank.0, self.text.len());
        }
        let out = &mut self.text;
        writeln!(out, "\nRank {} on {}:", rank.rank, rank.host)?;
        if let Some(placement) = &rank.placement {
            writeln!(out, "  # on {}", super::topology::placement(placement))?;
        }
        if self.command.is_none() {
            write_command(out, rank)?;
        }
        let mut own = rows.iter().zip(&self.is_own).filter(|(_, is_own)| **is_own);
        own.try_for_each(|(row, _)| write_variable(out, row))
    }
}

pub fn write_text(
    out: &mut impl Write,
    how: &LaunchMode,
    planned: &[PlannedStep],
    preview: &Preview,
) -> Result<()> {
    let mut sections = Sections::default();
    preview.each_rank(preview.rank_count(), |rank, table| {
        sections.add(rank, table)
    })?;
    let later = sections.text.split_off(sections.stale.1);
    sections.text.clear();
    preview.each_rank(sections.stale.0, |rank, table| sections.add(rank, table))?;
    let (ranks, how) = (text::counted(preview.rank_count(), "rank"), mode(how));
    writeln!(
        out,
        "{ranks} {how}. Only a run can know what stands in <angle brackets>."
    )?;
    writeln!(out, "\n{}Every rank:", steps(planned))?;
    if let Some(rank) = &sections.command {
        write_command(out, rank)?;
    }
    sections
        .shared
        .iter()
        .flatten()
        .try_for_each(|row| write_variable(out, row))?;
    out.write_all(&sections.text)?;
    Ok(out.write_all(&later)?)
}
