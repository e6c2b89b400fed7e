//! Reads a file that a job names.

use super::Problem;
use crate::yaml::{Place, Source};
use rankrun_text as text;
use std::cell::RefCell;
use std::collections::BTreeMap;
use std::path::Path;
use std::rc::Rc;

const LARGEST_FILE: u64 = 1 << 20;

/// `asked_at` is where the file was named.
pub fn read(path: &Path, cwd: &Path, asked_at: &Place) -> Result<Rc<Source>, Problem> {
    let name = &*text::from_os(path);
    let text = rankrun_sys::files::read_text(&cwd.join(path), LARGEST_FILE).map_err(|error| {
        let file = if asked_at.source.name == name {
            "it"
        } else {
            name
        };
        Problem::new(asked_at, format!("cannot read {file}: {error}"))
    })?;
    Ok(Rc::new(Source {
        name: name.into(),
        text,
    }))
}

/// The job files that have been read, by name. A sweep reads each once, so that all its trials have the same.
#[derive(Default)]
pub struct JobFiles(pub(super) RefCell<BTreeMap<String, String>>);

impl JobFiles {
    pub(super) fn read(
        &self,
        name: &str,
        cwd: &Path,
        asked_at: &Place,
    ) -> Result<Rc<Source>, Problem> {
        let mut texts = self.0.borrow_mut();
        if let Some(text) = texts.get(name) {
            return Ok(Rc::new(Source {
                name: name.into(),
                text: text.clone(),
            }));
        }
        let source = read(&text::to_path(name), cwd, asked_at)?;
        texts.insert(name.into(), source.text.clone());
        Ok(source)
    }
}
