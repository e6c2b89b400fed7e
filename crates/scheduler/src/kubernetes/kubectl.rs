//! Runs the user's `kubectl`.

use crate::error::Error;
use rankrun_model::{Environment, KubernetesPlace};
use rankrun_sys::{command, process};
use serde_json::Value;
use std::process::Command;
use std::time::Duration;

/// Every command that lists runs waits this long for a cluster that cannot be reached.
const TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Clone, Copy)]
pub struct Kubectl<'a> {
    pub env: &'a Environment,
    /// What it leaves open is the user's current choice.
    pub place: &'a KubernetesPlace,
}

impl Kubectl<'_> {
    pub fn command(&self, words: &[&str]) -> Command {
        let mut command = process::command(&["kubectl"], self.env);
        command.args(
            self.place
                .context
                .iter()
                .map(|name| format!("--context={name}")),
        );
        command.args(
            self.place
                .namespace
                .iter()
                .map(|name| format!("--namespace={name}")),
        );
        command.args(words);
        command
    }

    pub fn run_within(
        &self,
        words: &[&str],
        input: &str,
        timeout: Duration,
    ) -> Result<Vec<u8>, Error> {
        let reply = command::run(self.command(words), input, timeout)
            .map_err(Error::io("cannot run kubectl"))?;
        // Before its own last line, kubectl logs each failed try.
        let is_log = |line: &&str| {
            line.strip_prefix(['E', 'W', 'I'])
                .is_some_and(|rest| rest.starts_with(|c: char| c.is_ascii_digit()))
        };
        let said = || Vec::from_iter(reply.stderr.lines().filter(|line| !is_log(line))).join("\n");
        if reply.succeeded {
            Ok(reply.stdout)
        } else {
            Err(Error::Command(format!("kubectl: {}", said())))
        }
    }

    pub fn run(&self, words: &[&str], input: &str) -> Result<Vec<u8>, Error> {
        self.run_within(words, input, TIMEOUT)
    }

    pub fn json(&self, words: &[&str], input: &str) -> Result<Value, Error> {
        let output = self.run(&[words, &["--output=json"]].concat(), input)?;
        serde_json::from_slice(&output)
            .map_err(|error| Error::Command(format!("kubectl's answer cannot be read: {error}")))
    }

    /// The objects that `kubectl get` lists.
    pub fn get(&self, kinds: &str, filter: &str) -> Result<Vec<Value>, Error> {
        let mut list = self.json(&["get", kinds, filter], "")?;
        Ok(if let Value::Array(items) = list["items"].take() {
            items
        } else {
            Vec::new()
        })
    }

    /// The context and the server that it talks to.
    pub fn resolve(&self) -> KubernetesPlace {
        let config = self
            .json(&["config", "view", "--minify"], "")
            .unwrap_or_default();
        let text = |value: &Value| {
            value
                .as_str()
                .filter(|text| !text.is_empty())
                .map(String::from)
        };
        KubernetesPlace {
            context: text(&config["current-context"]),
            server: text(&config["clusters"][0]["cluster"]["server"]),
            namespace: self.place.namespace.clone(),
        }
    }
}
