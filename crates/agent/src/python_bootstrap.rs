//! The Python code that rankrun can put into ranks, and the variables that load it.

use rankrun_model::{Environment, Signal};
use rankrun_sys::process::TempDir;
use rankrun_text as text;
use std::path::{Path, PathBuf};
use std::{fs, io};

macro_rules! files {
    ($($name:literal),*) => { [$(($name, include_str!(concat!("../python/", $name)))),*] };
}
const FILES: [(&str, &str); 9] = files![
    "rankrun_debugger.py",
    "rankrun_exit.py",
    "rankrun_hazards.py",
    "rankrun_imports.py",
    "rankrun_learning.py",
    "rankrun_loader.py",
    "rankrun_preloader.py",
    "rankrun_profiler.py",
    "sitecustomize.py"
];

/// A rank writes its stacks at this. Few programs use a real-time signal this far up.
pub fn stack_signal() -> Signal {
    Signal(libc::SIGRTMIN() + 13)
}

/// Makes the next Python process that starts with `env` run our `sitecustomize`.
pub fn load(temp_dir: &TempDir, env: &mut Environment) -> io::Result<()> {
    let folder: PathBuf = temp_dir.path()?.join("python");
    if text::from_os(&folder).contains(':') {
        return Err(io::Error::other(
            "PYTHONPATH cannot hold the temporary directory, whose name has a colon",
        ));
    }
    if !FILES.iter().all(|(name, _)| folder.join(name).exists()) {
        // A cleaner may have left a part of it.
        let _ = fs::remove_dir_all(&folder);
        // The directory is there whole or not at all, even on a full disk.
        let partial = folder.with_extension("partial");
        fs::create_dir_all(&partial)?;
        FILES
            .iter()
            .try_for_each(|(name, code)| fs::write(partial.join(name), code))?;
        fs::rename(partial, &folder)?;
    }
    let own = env
        .get("PYTHONPATH")
        .filter(|path| !path.is_empty())
        .map(|path| format!(":{path}"));
    env.insert(
        "PYTHONPATH".into(),
        text::from_os(folder) + &own.unwrap_or_default(),
    );
    Ok(())
}

/// Has that process leave its stacks and dumps in `folder`, when it is asked.
pub fn answer_in(folder: &Path, env: &mut Environment) -> io::Result<()> {
    fs::create_dir_all(folder)?;
    env.insert(
        "RANKRUN_STACKS".into(),
        format!("{}:{}", stack_signal().0, text::from_os(folder)),
    );
    Ok(())
}
