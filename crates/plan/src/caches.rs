//! Where libraries keep their caches, under a node-local root.

use rankrun_model::spec::Caches;
use rankrun_model::{Changes, Environment};
use std::path::{Path, PathBuf};

/// Each variable with its directory under the root.
const FOLDERS: &[(&str, &str)] = &[
    ("HF_HOME", "huggingface"),
    ("HF_HUB_CACHE", "huggingface/hub"),
    ("HUGGINGFACE_HUB_CACHE", "huggingface/hub"),
    ("HF_DATASETS_CACHE", "huggingface/datasets"),
    ("HF_ASSETS_CACHE", "huggingface/assets"),
    ("HF_MODULES_CACHE", "huggingface/modules"),
    // Transformers 5 no longer reads it.
    ("TRANSFORMERS_CACHE", "huggingface/transformers"),
    ("TORCH_HOME", "torch"),
    ("TORCH_EXTENSIONS_DIR", "torch_extensions"),
    ("TORCHINDUCTOR_CACHE_DIR", "torch_inductor"),
    ("PYTORCH_KERNEL_CACHE_PATH", "torch/kernels"),
    ("WANDB_DIR", "wandb"),
    ("WANDB_CACHE_DIR", "wandb/cache"),
    ("WANDB_CONFIG_DIR", "wandb/config"),
    ("WANDB_DATA_DIR", "wandb/data"),
    ("TIKTOKEN_CACHE_DIR", "tiktoken"),
    ("TRITON_CACHE_DIR", "triton"),
    ("MPLCONFIGDIR", "matplotlib"),
    ("XDG_CACHE_HOME", "xdg_cache"),
    ("XDG_CONFIG_HOME", "xdg_config"),
    ("XDG_DATA_HOME", "xdg_data"),
    ("CUDA_CACHE_PATH", "cuda_cache"),
    // Launch scripts set this name, while FlashAttention 4 reads the next.
    ("FLASH_ATTENTION_CACHE_DIR", "flash_attn"),
    ("FLASH_ATTENTION_CUTE_DSL_CACHE_DIR", "flash_attn"),
    ("VLLM_CACHE_ROOT", "vllm"),
    ("TMPDIR", "tmp"),
    ("TEMP", "tmp"),
    ("TMP", "tmp"),
];

/// A socket's path holds 107 bytes, and Python's multiprocessing adds `/pymp-XXXXXXXX/listener-XXXXXXXX`.
const LONGEST_TMPDIR: usize = 107 - 32;

fn moved(caches: &Caches) -> impl Iterator<Item = &(&'static str, &'static str)> {
    let is_kept = |name: &str| caches.except.iter().any(|kept| kept == name);
    FOLDERS.iter().filter(move |(name, _)| !is_kept(name))
}

pub fn folders(caches: &Caches, root: &Path) -> Vec<PathBuf> {
    moved(caches).map(|(_, folder)| root.join(folder)).collect()
}

pub fn variables(caches: &Caches, root: &Path, env: &Environment) -> Changes {
    let mut changes = Changes::default();
    for (name, folder) in moved(caches) {
        changes.set(name, rankrun_text::from_os(root.join(folder)), "caches");
    }
    // The saved token is looked for under HF_HOME, which is about to move.
    let under = |name: &str, rest: &str| Some(format!("{}{rest}", env.get(name)?));
    let old_home = under("HF_HOME", "")
        .or_else(|| under("XDG_CACHE_HOME", "/huggingface"))
        .or_else(|| under("HOME", "/.cache/huggingface"));
    if let Some(home) = old_home.filter(|_| !env.contains_key("HF_TOKEN_PATH")) {
        changes.set("HF_TOKEN_PATH", format!("{home}/token"), "caches");
    }
    // Every node must find the interpreter that uv installs on the first.
    let old_data = under("XDG_DATA_HOME", "").or_else(|| under("HOME", "/.local/share"));
    if let Some(data) = old_data.filter(|_| !env.contains_key("UV_PYTHON_INSTALL_DIR")) {
        changes.set(
            "UV_PYTHON_INSTALL_DIR",
            format!("{data}/uv/python"),
            "caches",
        );
    }
    changes
}

pub fn warning(caches: &Caches, root: &Path) -> Option<String> {
    let length = root.as_os_str().len() + "/tmp".len();
    (length > LONGEST_TMPDIR && moved(caches).any(|(name, _)| *name == "TMPDIR")).then(|| {
        format!(
            "the cache root makes TMPDIR {length} bytes long; above {LONGEST_TMPDIR}, the sockets of \
             data loaders fail. Use a shorter root, or caches.except: [TMPDIR]"
        )
    })
}
