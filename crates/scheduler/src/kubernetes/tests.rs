use super::listing::Listing;
use super::merge::merge;
use super::node_sets::job_id;
use super::outcome::outcome;
use super::pod::termination_message;
use proptest::prelude::*;
use rankrun_model::{Cause, Kind, Signal, Summary};
use serde_json::{Value, json};

#[test]
fn named_items_merge_and_other_lists_replace() {
    let mut base = json!({"a": [{"name": "x", "v": 1, "w": 1}], "b": [1], "c": 1, "m": [{"name": "x", "mountPath": "/x"}]});
    merge(
        &mut base,
        &json!({"a": [{"name": "y"}, {"name": "x", "v": 2}], "b": [2], "c": null, "m": [{"name": "y", "mountPath": "/x"}]}),
    );
    assert_eq!(
        base,
        json!({"a": [{"name": "x", "v": 2, "w": 1}, {"name": "y"}], "b": [2], "m": [{"name": "y", "mountPath": "/x"}]})
    );
}

fn failed_job(reason: &str, pod: Value) -> Listing {
    let job = json!({"metadata": {"name": "j"}, "status": {"conditions": [{"type": "Failed", "status": "True", "reason": reason}]}});
    Listing {
        id: "j".into(),
        jobs: vec![job],
        pods: vec![json!({"spec": {"hostname": "j-1"}, "status": pod})],
    }
}

fn kind(listing: &Listing, recorded: Kind, host: &str) -> Option<Kind> {
    let cause = Cause::new(recorded, "").on(host);
    let summary = if recorded == Kind::Cancelled {
        Summary::stopped(cause, Signal::TERM)
    } else {
        Summary::failure(cause)
    };
    Some(outcome(listing, Some(summary), || &[]).cause?.kind)
}

#[test]
fn a_pods_fate_explains_only_the_loss_of_that_pod() {
    let killed = json!({"containerStatuses": [{"name": "rankrun", "state": {"terminated": {"reason": "OOMKilled"}}}]});
    let listing = failed_job("PodFailurePolicy", killed);
    assert_eq!(kind(&listing, Kind::NodeLost, "j-1"), Some(Kind::HostOom));
    assert_eq!(kind(&listing, Kind::NodeLost, "j-2"), Some(Kind::NodeLost));
    assert_eq!(
        kind(&listing, Kind::Exception, "j-1"),
        Some(Kind::Exception)
    );
    let evicted = failed_job("PodFailurePolicy", json!({"reason": "Evicted"}));
    assert_eq!(
        kind(&evicted, Kind::Cancelled, "j-1"),
        Some(Kind::Preempted)
    );
    assert_eq!(
        kind(
            &failed_job("DeadlineExceeded", json!({})),
            Kind::Cancelled,
            "j-1"
        ),
        Some(Kind::Deadline)
    );
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), cases: 64, ..ProptestConfig::default() })]

    #[test]
    fn any_name_gives_a_valid_label(name in any::<String>()) {
        let id = job_id(&name, &String::from("20260101-120000-3f2a1c-9999").try_into().unwrap());
        prop_assert!(id.len() <= 40 && id.ends_with("-3f2a1c-9999") && !id.contains("--"));
        prop_assert!(id.starts_with(|c: char| c.is_ascii_lowercase()));
        prop_assert!(id.chars().all(|c| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-'));
    }

    #[test]
    fn a_termination_message_fits_and_can_be_read(word in any::<String>(), times in 0..3000_usize) {
        let cause = Cause::new(Kind::Exception, word.repeat(times)).shown_by(vec![word.repeat(times); 3]);
        let message = termination_message(&Summary::rank_failure(cause, 3));
        prop_assert!(message.len() <= 4096);
        prop_assert_eq!(serde_json::from_str::<Summary>(&message).unwrap().exit_code, 3);
    }
}
