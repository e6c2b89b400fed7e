//! Decides whether a directory may be emptied.

use std::path::Path;

/// Why `path` must not be emptied. All paths are free of symbolic links.
///
/// `precious` names directories that must outlive the cleaning, such as the working directory.
pub fn refusal_reason(path: &Path, precious: &[(&str, &Path)]) -> Option<String> {
    const HOMES: [&str; 3] = ["home", "Users", "users"];
    let holds_homes = |folder: &Path| {
        folder
            .file_name()
            .is_some_and(|name| HOMES.iter().any(|home| name == *home))
    };
    if let Some((what, folder)) = precious.iter().find(|(_, folder)| folder.starts_with(path)) {
        let verb = if *folder == path { "is" } else { "holds" };
        Some(format!("it {verb} {what}"))
    } else if path.components().count() <= 2 {
        Some("it is at the top of the file system".into())
    } else {
        (holds_homes(path) || path.parent().is_some_and(holds_homes))
            .then(|| "it is a home directory".into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_ordinary_folder_may_be_emptied() {
        let precious = [("the workspace", Path::new("/lus/me/project"))];
        for path in [
            "/",
            "/tmp",
            "/home/other",
            "/global/home",
            "/lus/me",
            "/lus/me/project",
        ] {
            assert!(
                refusal_reason(Path::new(path), &precious).is_some(),
                "{path}"
            );
        }
        for path in [
            "/raid/cache",
            "/home/me/ckpt",
            "/lus/me/project/ckpt",
            "/lus/me/project2",
        ] {
            assert_eq!(refusal_reason(Path::new(path), &precious), None, "{path}");
        }
    }
}
