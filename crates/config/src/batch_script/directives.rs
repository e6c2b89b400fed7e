//! A batch script's `#SBATCH` lines.

const SHORT: [(char, &str); 24] = [
    ('A', "account"),
    ('a', "array"),
    ('C', "constraint"),
    ('c', "cpus-per-task"),
    ('D', "chdir"),
    ('d', "dependency"),
    ('e', "error"),
    ('F', "nodefile"),
    ('G', "gpus"),
    ('H', "hold"),
    ('J', "job-name"),
    ('k', "no-kill"),
    ('L', "licenses"),
    ('M', "clusters"),
    ('m', "distribution"),
    ('N', "nodes"),
    ('n', "ntasks"),
    ('o', "output"),
    ('p', "partition"),
    ('q', "qos"),
    ('s', "oversubscribe"),
    ('t', "time"),
    ('w', "nodelist"),
    ('x', "exclude"),
];

pub fn long_name(letter: char) -> Option<&'static str> {
    SHORT
        .iter()
        .find(|(short, _)| *short == letter)
        .map(|(_, long)| *long)
}

/// Long names with their values; a switch has none. Like sbatch, it stops at the first command.
pub fn read(script: &str) -> Vec<(String, Option<String>)> {
    let head = script
        .lines()
        .take_while(|line| line.trim().is_empty() || line.trim_start().starts_with('#'));
    let mut options = Vec::<(String, Option<String>)>::new();
    for line in head.filter_map(|line| line.strip_prefix("#SBATCH")) {
        let mut awaits_value = false;
        for word in shell_words::split(line)
            .unwrap_or_else(|_| line.split_whitespace().map(String::from).collect())
        {
            let (name, value) = match (
                word.strip_prefix("--"),
                word.strip_prefix('-')
                    .and_then(|short| long_name(short.chars().next()?)),
            ) {
                (Some(long), _) => long.split_once('=').unwrap_or((long, "")),
                (None, Some(long)) => (long, word[2..].trim_start_matches('=')),
                (None, None) => {
                    if let Some((_, value)) = options
                        .last_mut()
                        .filter(|_| std::mem::take(&mut awaits_value))
                    {
                        *value = Some(word);
                    }
                    continue;
                }
            };
            awaits_value = value.is_empty();
            options.retain(|(known, _)| known != name);
            options.push((name.into(), (!value.is_empty()).then(|| value.into())));
        }
    }
    options
}
