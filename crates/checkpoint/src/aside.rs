//! What rankrun keeps in the checkpoint directory: quarantined checkpoints, and one copy.
//!
//! Their names are hidden and have endings of their own, so that the program's search misses them.

use crate::Directory;
use crate::contents::{Contents, is_gone};
use crate::layouts::{Layout, tracker_text};
use rankrun_model::Checkpoint;
use rankrun_text as text;
use std::path::{Path, PathBuf};
use std::{fs, io};

const FOLDER: &str = ".rankrun";
/// It holds the copy under `DATA`, and in `NAME` what it is a copy of.
const COPY: &str = "copy";
const DATA: &str = "data";
const NAME: &str = "name";

fn remove(folder: &Path) -> io::Result<()> {
    match fs::remove_dir_all(folder) {
        Err(error) if is_gone(&error) => Ok(()),
        removed => removed,
    }
}

/// The copy keeps the files' times, so it has the original's version.
fn copy(contents: &Contents, to: &Path) -> io::Result<()> {
    for file in &contents.files {
        let target = if contents.is_dir {
            to.join(text::to_path(&file.name))
        } else {
            to.into()
        };
        fs::create_dir_all(target.parent().unwrap_or(to))?;
        fs::copy(&file.path, &target)?;
        let target = fs::File::open(target)?;
        target.set_modified(file.path.metadata()?.modified()?)?;
        target.sync_all()?;
    }
    Ok(())
}

impl Directory {
    fn own(&self, name: &str) -> PathBuf {
        self.path.join(FOLDER).join(text::to_path(name))
    }

    fn move_aside(&self, path: &Path, name: &str) -> io::Result<PathBuf> {
        let time = jiff::Timestamp::now().strftime("%Y%m%d-%H%M%S%.6f");
        let target = self.own(&format!("{time}-{}.aside", name.replace('/', "-")));
        fs::create_dir_all(self.own(""))?;
        fs::rename(path, &target)?;
        Ok(target)
    }

    /// A tracker that names the checkpoint is made to name `chosen`.
    pub(crate) fn quarantine(
        &self,
        contents: &Contents,
        chosen: Option<&Contents>,
        say: &mut dyn FnMut(String),
    ) -> io::Result<()> {
        let name = &contents.version.name;
        let target = self.move_aside(&contents.path, name)?;
        say(format!("moved {name} to {}", target.display()));
        if let Some(tracker) = Layout::of(contents).and_then(|layout| layout.tracker) {
            let path = contents.path.with_file_name(tracker);
            if fs::read_to_string(&path)
                .is_ok_and(|latest| ["", &tracker_text(tracker, name)].contains(&latest.trim()))
            {
                self.move_aside(&path, tracker)?;
                if let Some(chosen) = chosen {
                    fs::write(&path, tracker_text(tracker, &chosen.version.name))?;
                }
            }
        }
        Ok(())
    }

    /// The old copy stays under a second name while a new one replaces it.
    fn kept_copy(&self) -> io::Result<Option<Contents>> {
        for folder in [self.own(COPY), self.own(COPY).with_extension("old")] {
            match fs::read_to_string(folder.join(NAME)) {
                Err(error) if is_gone(&error) => {}
                name => return Contents::read(&folder.join(DATA), &name?),
            }
        }
        Ok(None)
    }

    /// Copies a complete checkpoint. The earlier copy stays if the program overwrites this one meanwhile.
    pub fn keep_copy(&self, version: &Checkpoint) -> io::Result<()> {
        let unchanged = || {
            io::Result::Ok(
                self.contents(&version.name)?
                    .filter(|now| now.version == *version),
            )
        };
        let is_kept = self
            .kept_copy()?
            .is_some_and(|kept| kept.version == *version);
        let Some(contents) = unchanged()?.filter(|_| !is_kept) else {
            return Ok(());
        };
        let [folder, new, old] =
            ["", "new", "old"].map(|ending| self.own(COPY).with_extension(ending));
        remove(&new)?;
        let copied = copy(&contents, &new.join(DATA));
        if unchanged()?.is_none() {
            return remove(&new);
        } else if let Err(error) = copied.and_then(|()| fs::write(new.join(NAME), &version.name)) {
            return remove(&new).and(Err(error));
        }
        if folder.try_exists()? {
            remove(&old)?;
            fs::rename(&folder, &old)?;
        }
        fs::rename(new, folder)?;
        remove(&old)
    }

    /// Puts the copy back if its original is torn or gone. `true` if it did.
    pub(crate) fn restore_copy(
        &self,
        incomplete: &[(Contents, String)],
        has_run: bool,
        say: &mut dyn FnMut(String),
    ) -> io::Result<bool> {
        let Some(kept) = self.kept_copy()? else {
            return Ok(false);
        };
        let name = &kept.version.name;
        let (original, torn) = (
            self.path.join(text::to_path(name)),
            incomplete
                .iter()
                .find(|(torn, _)| torn.version.name == *name),
        );
        if torn.is_none() && original.try_exists()? {
            return Ok(false);
        } else if torn.is_none() && !has_run {
            // The user has removed the original to start afresh, so the copy must never come back.
            let target = self.move_aside(&kept.path, name)?;
            say(format!(
                "{name} has been removed; its last copy is now {}",
                target.display()
            ));
            return Ok(false);
        }
        let restored = self.own("restored");
        remove(&restored)?;
        copy(&kept, &restored.join(DATA))?;
        let why = match torn {
            Some((_, why)) => format!(
                "is incomplete ({why}), and was moved to {}",
                self.move_aside(&original, name)?.display()
            ),
            None => "is gone".into(),
        };
        fs::rename(restored.join(DATA), &original)?;
        say(format!(
            "warning: {} {why}; the last complete copy takes its place",
            original.display()
        ));
        remove(&restored).map(|()| true)
    }
}
