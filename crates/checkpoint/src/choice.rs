//! Chooses the checkpoint that an attempt resumes from.

use crate::Directory;
use crate::contents::Contents;
use crate::verdict::Verdict;
use rankrun_model::{CheckpointChoice, CheckpointHistory};
use std::io;

/// The choice, with what it passed over.
#[derive(Default)]
struct Survey {
    chosen: Option<Contents>,
    is_verified: bool,
    incomplete: Vec<(Contents, String)>,
    rejected: Vec<Contents>,
}

impl Directory {
    fn survey(&self, history: &CheckpointHistory) -> io::Result<Survey> {
        let (listing, mut survey) = (self.list()?, Survey::default());
        for entry in &listing {
            let Some(contents) = self.contents(&entry.name)? else {
                continue;
            };
            if history.rejected.contains(&contents.version) {
                survey.rejected.push(contents);
                continue;
            }
            let verdict = match &history.latest {
                Some(latest) if *latest == contents.version => Verdict::Complete,
                latest => {
                    let is_this_runs = latest
                        .as_ref()
                        .is_none_or(|latest| contents.version.modified > latest.modified);
                    self.judge(&contents, &listing, history.has_run && is_this_runs)?
                }
            };
            if let Verdict::Incomplete(why) = verdict {
                survey.incomplete.push((contents, why));
            } else {
                (survey.chosen, survey.is_verified) =
                    (Some(contents), verdict == Verdict::Complete);
                break;
            }
        }
        Ok(survey)
    }

    /// The name of the newest complete checkpoint. It changes nothing.
    pub fn newest(&self) -> io::Result<Option<String>> {
        Ok(self
            .survey(&CheckpointHistory::default())?
            .chosen
            .map(|chosen| chosen.version.name))
    }

    /// Also restores a copy and moves checkpoints aside, where the job asks for that. `say` tells the user.
    pub fn choose(
        &self,
        history: &CheckpointHistory,
        say: &mut dyn FnMut(String),
    ) -> io::Result<CheckpointChoice> {
        let mut survey = self.survey(history)?;
        if self.spec.keep_copy && self.restore_copy(&survey.incomplete, history.has_run, say)? {
            survey = self.survey(history)?;
        }
        for (contents, why) in &survey.incomplete {
            say(format!(
                "warning: {} is incomplete: {why}",
                contents.path.display()
            ));
        }
        let choice = CheckpointChoice {
            chosen: survey.chosen.as_ref().map(|chosen| chosen.version.clone()),
            fell_back: !survey.rejected.is_empty(),
        };
        // The job ends here, and the user must find the directory as it was.
        if choice.fell_back && choice.chosen.is_none() {
            return Ok(choice);
        }
        if self.spec.quarantine {
            for contents in survey
                .incomplete
                .iter()
                .map(|(contents, _)| contents)
                .chain(&survey.rejected)
            {
                self.quarantine(contents, survey.chosen.as_ref(), say)?;
            }
        }
        say(match (&survey.chosen, &history.latest) {
            (Some(chosen), _) if survey.is_verified => {
                format!("resuming from {}", chosen.path.display())
            }
            (Some(chosen), _) => format!(
                "warning: resuming from {}, whose layout does not show whether it is complete\n  hint: set checkpoints.complete",
                chosen.path.display()
            ),
            (None, Some(latest)) => format!(
                "warning: {} no longer holds {} or any other complete checkpoint; starting without one",
                self.path.display(),
                latest.name
            ),
            (None, None) => format!(
                "{} holds no complete checkpoint; starting without one",
                self.path.display()
            ),
        });
        Ok(choice)
    }
}
