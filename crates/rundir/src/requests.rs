//! Requests to a running job, as files in its run directory.
//!
//! They need no port and no secret, and reach the coordinator from any host that shares the directory.
//! The file's owner says who asks.

use crate::error::{Error, Result};
use crate::{Liveness, RunDir};
use rankrun_model::{Answer, Request};
use rankrun_sys::Ignore;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

const FOLDER: &str = "requests";
const LOOK_EVERY: Duration = Duration::from_millis(250);
/// While somebody waits for the outcome.
const LOOK_OFTEN: Duration = Duration::from_millis(10);

impl RunDir {
    /// Gives each request and its name to `take`, on a thread that lasts until `take` says `false`.
    /// It looks more often while a request `is_awaited`.
    pub fn watch_requests(
        &self,
        owner: u32,
        is_awaited: Arc<AtomicBool>,
        take: impl Fn(String, Request) -> bool + Send + 'static,
    ) -> std::io::Result<()> {
        let dir = self.clone();
        let look = move || loop {
            std::thread::sleep(if is_awaited.load(Ordering::Relaxed) {
                LOOK_OFTEN
            } else {
                LOOK_EVERY
            });
            for entry in fs::read_dir(dir.path().join(FOLDER))
                .into_iter()
                .flatten()
                .flatten()
            {
                let Some(name) = entry
                    .file_name()
                    .to_str()
                    .and_then(|name| Some(name.strip_suffix(".ask")?.to_owned()))
                else {
                    continue;
                };
                // A link could lend another user one of the owner's files.
                let is_owners = entry.metadata().is_ok_and(|file| {
                    file.is_file() && file.nlink() == 1 && [owner, 0].contains(&file.uid())
                });
                let request =
                    is_owners.then(|| serde_json::from_slice(&fs::read(entry.path()).ok()?).ok());
                match fs::remove_file(entry.path()).ok().and(request) {
                    Some(Some(request)) => {
                        let goes_on = take(name, request);
                        if !goes_on {
                            return;
                        }
                    }
                    Some(None) => drop(dir.answer(
                        &name,
                        &Answer::Refused("the run's rankrun does not know this request".into()),
                    )),
                    None => {}
                }
            }
        };
        std::thread::Builder::new()
            .name("requests".into())
            .spawn(look)
            .map(drop)
    }

    pub fn answer(&self, name: &str, answer: &Answer) -> std::io::Result<()> {
        self.write_json(&format!("{FOLDER}/{name}.answer"), answer)
    }

    /// Waits for the answer. `user` and `host` are the caller's.
    pub fn ask(
        &self,
        request: Request,
        user: u32,
        host: &str,
        timeout: Duration,
    ) -> Result<Answer> {
        let place = self.path();
        if !self.holds_a_run() {
            return Err(Error::NotRunning(place.into()));
        }
        let owner = self.path().join(crate::dir::EVENTS).metadata()?;
        if ![owner.uid(), 0].contains(&user) {
            return Err(Error::NotOwner(place.into(), owner.uid()));
        } else if self.liveness(host) == Liveness::Over {
            return Err(Error::NotRunning(place.into()));
        }
        let (folder, name) = (
            self.path().join(FOLDER),
            format!("{:016x}", fastrand::u64(..)),
        );
        fs::create_dir_all(&folder).map_err(Error::file("write to", place))?;
        // Root's directory would be closed to the job.
        std::os::unix::fs::lchown(&folder, Some(owner.uid()), None)
            .ignore("giving the requests to their owner");
        self.write_json(&format!("{FOLDER}/{name}.ask"), &request)
            .map_err(Error::file("write to", place))?;
        let (answer, began) = (folder.join(format!("{name}.answer")), Instant::now());
        loop {
            let is_over = self.liveness(host) == Liveness::Over;
            // Listing the directory makes NFS look again.
            if fs::read_dir(&folder)?
                .flatten()
                .any(|entry| entry.path() == answer)
            {
                let bytes = fs::read(&answer)?;
                fs::remove_file(&answer).ignore("removing an answer");
                return serde_json::from_slice(&bytes)
                    .map_err(|error| Error::Damaged(answer, error));
            } else if is_over || began.elapsed() > timeout {
                let was_taken = fs::remove_file(folder.join(format!("{name}.ask"))).is_err();
                match (is_over, &request) {
                    (true, Request::Stop | Request::Kill) if was_taken => return Ok(Answer::Done),
                    (true, _) => return Err(Error::EndedUnanswered(place.into())),
                    (false, _) => return Err(Error::NoAnswer(place.into(), timeout)),
                }
            }
            std::thread::sleep(LOOK_EVERY / 5);
        }
    }
}
