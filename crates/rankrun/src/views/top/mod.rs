//! What `rankrun top` shows, and what its keys do. Nothing here does I/O.

mod drawing;

use rankrun_rundir::analysis::{NodeStatus, RankStatus, Status};
use rankrun_text as text;
use ratatui::crossterm::event::{KeyCode, KeyEvent, KeyModifiers};

/// What the screen needs from outside.
pub enum ScreenRequest {
    Quit,
    Log { attempt: u32, rank: u32 },
    Stack(u32),
}

#[derive(Clone, Copy, PartialEq)]
enum Table {
    Ranks,
    Nodes,
}

/// Text that covers the tables.
struct Page {
    rank: u32,
    is_log: bool,
    lines: Vec<String>,
    /// The first row shown; `None` follows the end.
    top: Option<usize>,
    /// As last drawn: the first row from which the end can be seen.
    last_top: usize,
}

pub struct Screen {
    /// Of the job, or of the role that is shown.
    status: Status,
    /// The whole of a job with roles, and which of them is shown.
    job: Option<(Status, usize)>,
    /// Why the latest reading failed.
    trouble: Option<String>,
    table: Table,
    selected: usize,
    first_row: usize,
    only_flagged: bool,
    /// The digits of a rank to go to.
    typed: String,
    page: Option<Page>,
    /// As last drawn.
    rows_in_view: usize,
}

impl Screen {
    pub fn new(status: Status) -> Self {
        let mut screen = Self {
            status: status.clone(),
            job: None,
            trouble: None,
            table: Table::Ranks,
            selected: 0,
            first_row: 0,
            only_flagged: false,
            typed: String::new(),
            page: None,
            rows_in_view: 1,
        };
        screen.show(status, 0);
        screen
    }

    /// Of a job with roles it shows the one so many `steps` after the present one.
    fn show(&mut self, status: Status, steps: usize) {
        let Some(lead) = status.lead_role() else {
            return (self.status, self.job) = (status, None);
        };
        let shown =
            (self.job.as_ref().map_or(lead, |(_, shown)| *shown) + steps) % status.roles.len();
        (self.status, self.job) = (status.roles[shown].clone(), Some((status, shown)));
    }

    /// The record of the ranks that are shown.
    pub fn run_dir(&self) -> &std::path::Path {
        &self.status.run_dir
    }

    fn is_flagged(&self, rank: &RankStatus) -> bool {
        let culprit = self.status.cause.as_ref().and_then(|cause| cause.rank);
        rank.state == "failed"
            || culprit.is_some_and(|culprit| culprit.0 == rank.rank)
            || self
                .status
                .flags
                .iter()
                .any(|flag| flag.rank == Some(rank.rank))
    }

    fn is_flagged_node(&self, node: &NodeStatus) -> bool {
        let mut ranks = node
            .ranks
            .iter()
            .filter_map(|rank| self.status.ranks.get(*rank as usize));
        node.role == "lost" || ranks.any(|rank| self.is_flagged(rank))
    }

    fn ranks(&self) -> Vec<&RankStatus> {
        self.status
            .ranks
            .iter()
            .filter(|rank| !self.only_flagged || self.is_flagged(rank))
            .collect()
    }

    fn nodes(&self) -> Vec<&NodeStatus> {
        self.status
            .nodes
            .iter()
            .filter(|node| !self.only_flagged || self.is_flagged_node(node))
            .collect()
    }

    fn row_count(&self) -> usize {
        match self.table {
            Table::Ranks => self.ranks().len(),
            Table::Nodes => self.nodes().len(),
        }
    }

    /// On a node's row, its first rank.
    fn selected_rank(&self) -> Option<u32> {
        match self.table {
            Table::Ranks => Some(self.ranks().get(self.selected)?.rank),
            Table::Nodes => self.nodes().get(self.selected)?.ranks.first().copied(),
        }
    }

    /// Selects that rank's row, or the nearest after it.
    fn go_to(&mut self, rank: u32) {
        let before = match self.table {
            Table::Ranks => self.ranks().partition_point(|other| other.rank < rank),
            Table::Nodes => self
                .nodes()
                .iter()
                .take_while(|node| node.ranks.last().is_some_and(|last| *last < rank))
                .count(),
        };
        self.selected = before.min(self.row_count().saturating_sub(1));
    }

    /// Makes a change to the rows, and stays at the same rank.
    fn rearrange(&mut self, change: impl FnOnce(&mut Self)) {
        let rank = self.selected_rank();
        change(self);
        match rank {
            Some(rank) => self.go_to(rank),
            None => self.selected = self.selected.min(self.row_count().saturating_sub(1)),
        }
    }

    fn request_log(&self) -> Option<ScreenRequest> {
        // A reader who has scrolled back keeps the lines that they are reading.
        let page = self
            .page
            .as_ref()
            .filter(|page| page.is_log && page.top.is_none())?;
        Some(ScreenRequest::Log {
            attempt: self.status.attempt?,
            rank: page.rank,
        })
    }

    pub fn update(&mut self, reading: Result<Status, String>) -> Option<ScreenRequest> {
        self.trouble = reading
            .map(|status| self.rearrange(|screen| screen.show(status, 0)))
            .err();
        self.request_log()
    }

    pub fn show_log(&mut self, lines: Vec<String>) {
        if let Some(page) = &mut self.page {
            page.lines = lines;
        }
    }

    pub fn show_stack(&mut self, rank: u32, stack: &str) {
        if let Some(page) = self
            .page
            .as_mut()
            .filter(|page| !page.is_log && page.rank == rank)
        {
            page.lines = stack
                .lines()
                .map(|line| text::visible(line.as_bytes()))
                .collect();
        }
    }

    fn open(&mut self, is_log: bool) -> Option<ScreenRequest> {
        let rank = self
            .page
            .as_ref()
            .map(|page| page.rank)
            .or(self.selected_rank())?;
        let (lines, top) = if is_log {
            (Vec::new(), None)
        } else {
            (vec!["Asking the rank...".into()], Some(0))
        };
        self.page = Some(Page {
            rank,
            is_log,
            lines,
            top,
            last_top: 0,
        });
        if is_log {
            self.request_log()
        } else {
            Some(ScreenRequest::Stack(rank))
        }
    }

    fn scroll(&mut self, rows: isize) -> Option<ScreenRequest> {
        let last_row = self.row_count().saturating_sub(1);
        match &mut self.page {
            Some(page) => {
                let top = page
                    .top
                    .unwrap_or(page.last_top)
                    .saturating_add_signed(rows);
                page.top = (top < page.last_top).then_some(top);
            }
            None => self.selected = self.selected.saturating_add_signed(rows).min(last_row),
        }
        self.request_log()
    }

    pub fn press(&mut self, key: KeyEvent) -> Option<ScreenRequest> {
        let (typed, page) = (std::mem::take(&mut self.typed), self.rows_in_view as isize);
        match key.code {
            KeyCode::Char('c') if key.modifiers.contains(KeyModifiers::CONTROL) => {
                return Some(ScreenRequest::Quit);
            }
            KeyCode::Char('q') | KeyCode::Esc if self.page.is_some() => self.page = None,
            KeyCode::Char('q') => return Some(ScreenRequest::Quit),
            KeyCode::Down | KeyCode::Char('j') => return self.scroll(1),
            KeyCode::Up | KeyCode::Char('k') => return self.scroll(-1),
            KeyCode::PageDown | KeyCode::Char(' ') => return self.scroll(page),
            KeyCode::PageUp | KeyCode::Char('b') => return self.scroll(-page),
            KeyCode::Home | KeyCode::Char('g') => return self.scroll(isize::MIN),
            KeyCode::End | KeyCode::Char('G') => return self.scroll(isize::MAX),
            KeyCode::Enter | KeyCode::Char('l') => return self.open(true),
            KeyCode::Char('s') => return self.open(false),
            _ if self.page.is_some() => {}
            KeyCode::Tab => self.rearrange(|screen| {
                screen.table = if screen.table == Table::Ranks {
                    Table::Nodes
                } else {
                    Table::Ranks
                }
            }),
            KeyCode::Char('r') if let Some((job, _)) = self.job.clone() => {
                self.rearrange(|screen| screen.show(job, 1))
            }
            KeyCode::Char('f') => self.rearrange(|screen| screen.only_flagged ^= true),
            KeyCode::Char(digit @ '0'..='9') => {
                // A number that no rank has begins a new one.
                let longer = format!("{typed}{digit}");
                let is_rank = longer
                    .parse()
                    .is_ok_and(|rank: usize| rank < self.status.ranks.len());
                self.typed = if is_rank { longer } else { digit.into() };
                self.go_to(self.typed.parse().ok()?);
            }
            _ => {}
        }
        None
    }
}
