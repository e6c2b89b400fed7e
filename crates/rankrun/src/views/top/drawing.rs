//! Lays the screen out, for any size of terminal.

use super::{Screen, Table};
use crate::views::curve::Curve;
use crate::views::figures;
use rankrun_rundir::analysis::RunPhase;
use rankrun_text as text;
use rankrun_text::table;
use ratatui::Frame;
use ratatui::layout::{Constraint, Layout, Rect};
use ratatui::style::{Color, Style, Stylize};
use ratatui::symbols::Marker;
use ratatui::text::{Line, Span};
use ratatui::widgets::{Axis, Chart, Dataset, GraphType, Paragraph};

const ALERTS_SHOWN: usize = 3;
/// A shorter terminal has no room for the curve.
const FEWEST_ROWS_WITH_CURVE: u16 = 18;
const TABLE_KEYS: &str = "tab ranks/nodes  l log  s stack  f flagged  0-9 go to rank  q quit";
const PAGE_KEYS: &str = "↑↓ PgUp PgDn g G scroll  l log  s stack  q back";

impl Screen {
    fn heading(&self) -> Vec<Line<'static>> {
        let status = &self.status;
        let colour = match status.state {
            RunPhase::Running | RunPhase::Succeeded => Color::Green,
            RunPhase::Pending | RunPhase::Held | RunPhase::Unconfirmed | RunPhase::Stopped => {
                Color::Yellow
            }
            RunPhase::Lost | RunPhase::Failed => Color::Red,
        };
        let attempt = status
            .attempt
            .map(|attempt| format!("  attempt {attempt}"))
            .unwrap_or_default();
        let mut lines = vec![Line::from(vec![
            Span::from(format!("{} ", status.name)).bold(),
            Span::from(status.state.name()).fg(colour).bold(),
            Span::from(status.queue.as_ref().map_or_else(
                || {
                    format!(
                        " {}{attempt}  {}",
                        figures::span(status.seconds),
                        figures::size(status)
                    )
                },
                figures::waiting,
            )),
        ])];
        lines.extend(
            status
                .progress
                .iter()
                .map(|progress| Line::from(figures::progress(progress))),
        );
        lines.extend(figures::time_left(status).map(|left| Line::from(format!("left: {left}"))));
        let ended = status
            .restarted_after
            .iter()
            .filter(|_| status.between_attempts);
        let cause = status.cause.iter().chain(ended).map(|cause| &cause.what);
        let grave = self
            .trouble
            .iter()
            .chain(cause)
            .map(|what| Line::from(format!("! {}", text::visible(what.as_bytes()))).red());
        let flags = status
            .breakpoints
            .iter()
            .map(figures::breakpoint)
            .chain(status.flags.iter().map(|flag| flag.text.clone()))
            .map(|text| Line::from(format!("! {text}")).yellow());
        let mut alerts: Vec<Line> = grave.chain(flags).collect();
        if alerts.len() > ALERTS_SHOWN {
            let more = alerts.drain(ALERTS_SHOWN - 1..).count();
            alerts.push(Line::from(format!("! and {more} more; f shows their ranks")).yellow());
        }
        [Vec::from_iter(self.roles_line()), lines, alerts].concat()
    }

    /// It begins near the role that is shown, since a job may have more than fit.
    fn roles_line(&self) -> Option<Line<'static>> {
        let (job, shown) = self.job.as_ref()?;
        let role = |(at, status): (usize, &rankrun_rundir::analysis::Status)| {
            let span = Span::from(format!(
                " {} {} ",
                status.name,
                status.role.as_ref().map_or("", |role| role.phase)
            ));
            if at == *shown { span.reversed() } else { span }
        };
        let lead = Span::from(format!("{} {}  r next role: ", job.name, job.state.name())).bold();
        Some(
            [lead]
                .into_iter()
                .chain(
                    job.roles
                        .iter()
                        .enumerate()
                        .skip(shown.saturating_sub(2))
                        .map(role),
                )
                .collect(),
        )
    }

    fn draw_curve(curve: &Curve, frame: &mut Frame, area: Rect) {
        let line = |points| {
            Dataset::default()
                .marker(Marker::Braille)
                .graph_type(GraphType::Line)
                .cyan()
                .data(points)
        };
        let axis = |bounds: [f64; 2], labels: [String; 2]| {
            Axis::default().bounds(bounds).labels(labels).dark_gray()
        };
        let unit = if curve.by_step { "step" } else { "second" };
        let chart = Chart::new(curve.lines.iter().map(|(_, points)| line(points)).collect())
            .x_axis(axis(
                curve.x,
                [
                    format!("{:.0}", curve.x[0]),
                    format!("loss by {unit}  {:.0}", curve.x[1]),
                ],
            ))
            .y_axis(axis(curve.y, curve.y.map(figures::number)));
        frame.render_widget(chart, area);
    }

    /// Gives where in the table the view is.
    fn draw_table(&mut self, frame: &mut Frame, area: Rect) -> String {
        let (count, now) = (self.row_count(), self.status.until);
        self.rows_in_view = usize::from(area.height.saturating_sub(1)).max(1);
        let lowest = (self.selected + 1).saturating_sub(self.rows_in_view);
        self.first_row = self
            .first_row
            .min(count.saturating_sub(self.rows_in_view))
            .clamp(lowest, self.selected);
        let in_view = self.first_row..count.min(self.first_row + self.rows_in_view);
        let (rows, flagged): (_, Vec<bool>) = match self.table {
            Table::Ranks => {
                let ranks = &self.ranks()[in_view.clone()];
                (
                    figures::rank_table(ranks.iter().copied(), now),
                    ranks.iter().map(|rank| self.is_flagged(rank)).collect(),
                )
            }
            Table::Nodes => {
                let nodes = &self.nodes()[in_view.clone()];
                (
                    figures::node_table(nodes.iter().copied(), now),
                    nodes
                        .iter()
                        .map(|node| self.is_flagged_node(node))
                        .collect(),
                )
            }
        };
        let (text, width) = (table(rows), usize::from(area.width));
        let mut rows = text.lines();
        let heading = rows
            .next()
            .map(|heading| Line::from(format!(" {heading}")).bold());
        let rows = rows
            .zip(flagged)
            .zip(in_view)
            .map(|((row, is_flagged), position)| {
                let (mark, style) = if is_flagged {
                    ('!', Style::new().yellow())
                } else {
                    (' ', Style::new())
                };
                let line = Line::styled(format!("{mark}{row:width$}"), style);
                if position == self.selected {
                    line.reversed()
                } else {
                    line
                }
            });
        frame.render_widget(
            Paragraph::new(Vec::from_iter(heading.into_iter().chain(rows))),
            area,
        );
        format!("{}/{count}", count.min(self.selected + 1))
    }

    pub fn draw(&mut self, frame: &mut Frame) {
        let (heading, whole) = (self.heading(), frame.area());
        let has_room = self.page.is_none() && whole.height >= FEWEST_ROWS_WITH_CURVE;
        let curve = Curve::of(&self.status, |reading| reading.loss).filter(|_| has_room);
        let curve_rows = curve
            .as_ref()
            .map_or(0, |_| (whole.height * 3 / 10).min(14));
        let heights = [
            Constraint::Length(heading.len() as u16),
            Constraint::Length(curve_rows),
            Constraint::Fill(1),
            Constraint::Length(1),
        ];
        let [top, middle, body, foot] = Layout::vertical(heights).areas(whole);
        frame.render_widget(Paragraph::new(heading), top);
        if let Some(curve) = &curve {
            Self::draw_curve(curve, frame, middle);
        }
        let foot_text = match &mut self.page {
            None => format!("{}  {TABLE_KEYS}", self.draw_table(frame, body)),
            Some(page) => {
                let width = usize::from(body.width).max(1);
                let wrap = |line: &String| {
                    let letters: Vec<char> = line.chars().collect();
                    let rows = letters.chunks(width).map(String::from_iter);
                    Vec::from_iter(rows.chain(line.is_empty().then(String::new)))
                };
                let rows: Vec<String> = page.lines.iter().flat_map(wrap).collect();
                self.rows_in_view = usize::from(body.height.saturating_sub(1)).max(1);
                page.last_top = rows.len().saturating_sub(self.rows_in_view);
                let title = format!(
                    "{} of rank {}",
                    if page.is_log { "Log" } else { "Stack" },
                    page.rank
                );
                let title = Line::from(format!("{title:width$}")).bold().reversed();
                let shown = rows
                    .into_iter()
                    .skip(page.top.unwrap_or(page.last_top))
                    .take(self.rows_in_view);
                frame.render_widget(
                    Paragraph::new(Vec::from_iter(
                        [title].into_iter().chain(shown.map(Line::from)),
                    )),
                    body,
                );
                PAGE_KEYS.into()
            }
        };
        frame.render_widget(Line::from(foot_text).dim(), foot);
    }
}
