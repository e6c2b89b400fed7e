//! Why a job cannot be launched or submitted.

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The job or its command line asks for what cannot be done.
    #[error("{0}")]
    Usage(String),
    #[error(transparent)]
    Variable(#[from] rankrun_text::ParseError),
    #[error(transparent)]
    LaunchMode(#[from] rankrun_plan::LaunchModeError),
    #[error(transparent)]
    Roles(#[from] rankrun_plan::roles::RoleError),
    /// The scheduler would not take the job, and has said why.
    #[error("{0} refused the job\n  hint: --dry-run shows what was submitted")]
    Refused(&'static str),
    /// A command of the scheduler's has failed.
    #[error("{0}")]
    Command(String),
    #[error("{doing}")]
    Io {
        doing: String,
        source: std::io::Error,
    },
}

impl Error {
    pub(crate) fn usage(message: impl Into<String>) -> Self {
        Self::Usage(message.into())
    }

    pub(crate) fn io(doing: impl Into<String>) -> impl FnOnce(std::io::Error) -> Self {
        |source| Self::Io {
            doing: doing.into(),
            source,
        }
    }
}
