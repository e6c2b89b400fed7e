//! Packs a sweep's jobs into job arrays, and keeps its limit across them.

use super::sbatch::{Batch, output_in};
use crate::queue::{BatchJob, BatchSweep};
use rankrun_model::Environment;

/// Half of Slurm's default `max_script_size`.
const LARGEST_SCRIPT: usize = 2 << 20;

/// One call of sbatch: an array, or a single job.
pub struct Part {
    pub batch: Batch,
    /// Positions among the sweep's jobs.
    pub jobs: Vec<usize>,
    /// The part that must have ended before this one starts.
    pub follows: Option<usize>,
}

/// For each of these parts, how many of its jobs may run at once and which part it follows.
///
/// Slurm limits only one array. So the limit is shared out among chains of parts.
fn share_limit(parts: usize, limit: usize) -> impl Iterator<Item = (usize, Option<usize>)> {
    let chains = parts.min(limit);
    (0..parts).map(move |part| {
        (
            limit / chains + usize::from(part % chains < limit % chains),
            part.checked_sub(chains),
        )
    })
}

pub fn parts(sweep: &BatchSweep, largest_array: usize, env: &Environment) -> Vec<Part> {
    let (output, mut parts) = (
        output_in(sweep.log_dir, "slurm-%A_%a.out"),
        Vec::<(Part, usize)>::new(),
    );
    for (position, job) in sweep.jobs.iter().enumerate() {
        let batch = Batch::new(job, &output, env);
        // A task's own job id is not known until it starts.
        let fits = batch.suits_an_array()
            && !rankrun_text::from_os(job.run_dir).contains(BatchJob::JOB_ID);
        let has_room = |(part, bytes): &&mut (Part, usize)| {
            fits && part.jobs.len() < largest_array
                && bytes + job.json.len() < LARGEST_SCRIPT
                && part.batch == batch
        };
        match parts.iter_mut().find(has_room) {
            Some((part, bytes)) => {
                part.jobs.push(position);
                *bytes += job.json.len();
            }
            None => parts.push((
                Part {
                    batch,
                    jobs: vec![position],
                    follows: None,
                },
                job.json.len(),
            )),
        }
    }
    let shares = share_limit(
        parts.len(),
        sweep
            .limit
            .map_or(usize::MAX, |limit| limit.max(1) as usize),
    );
    let finish = |((mut part, _), (share, follows)): ((Part, usize), (usize, Option<usize>))| {
        match part.jobs[..] {
            [only] => part.batch = Batch::of_one(&sweep.jobs[only], env),
            ref jobs if share < jobs.len() => part
                .batch
                .set("array", format!("0-{}%{share}", jobs.len() - 1)),
            ref jobs => part.batch.set("array", format!("0-{}", jobs.len() - 1)),
        }
        Part { follows, ..part }
    };
    parts.into_iter().zip(shares).map(finish).collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_chains_together_have_exactly_the_limit() {
        for (parts, limit) in (1..12).flat_map(|parts| (1..30).map(move |limit| (parts, limit))) {
            let shares: Vec<_> = super::share_limit(parts, limit).collect();
            let firsts = shares.iter().filter(|(_, follows)| follows.is_none());
            assert_eq!(firsts.map(|(share, _)| share).sum::<usize>(), limit);
            assert!(shares.iter().all(|(share, follows)| *share > 0
                && follows.is_none_or(|earlier| shares[earlier].0 == *share)));
        }
    }
}
