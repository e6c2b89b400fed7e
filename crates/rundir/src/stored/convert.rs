//! Converts between a frozen type and the specification's type that it stands for.

use std::collections::{BTreeMap, BTreeSet};

pub trait Frozen<Spec>: Sized {
    fn store(spec: &Spec) -> Self;
    fn load(self) -> Spec;
}

/// Reaches every text in a stored value, so that secrets can be taken out and put back.
pub trait Texts {
    fn each_text(&mut self, _change: &mut dyn FnMut(&mut String)) {}
}

/// Types of the standard library, which are stored as they are.
macro_rules! unchanged {
    ($($type:ty),*) => {$(
        impl Frozen<$type> for $type {
            fn store(spec: &$type) -> Self { *spec }
            fn load(self) -> $type { self }
        }
        impl Texts for $type {}
    )*};
}

unchanged!(
    bool,
    u8,
    u16,
    u32,
    u64,
    f64,
    (i64, i64),
    std::time::Duration,
    std::net::SocketAddr,
    ipnet::IpNet
);

/// Types of the specification that are stored as a plain value.
macro_rules! scalar {
    ($($spec:ty as $stored:ty: $store:expr, $load:expr;)*) => {$(
        impl Frozen<$spec> for $stored {
            fn store(spec: &$spec) -> Self { ($store as fn(&$spec) -> Self)(spec) }
            fn load(self) -> $spec { ($load as fn(Self) -> $spec)(self) }
        }
    )*};
}

scalar! {
    String as String: String::clone, std::convert::identity;
    std::path::PathBuf as String: |path| rankrun_text::from_os(path), |text| rankrun_text::to_path(&text);
    rankrun_model::Signal as i32: |signal| signal.0, rankrun_model::Signal;
    rankrun_model::LocalRank as u32: |rank| rank.0, rankrun_model::LocalRank;
}

/// Names that events store too, and that are checked as they are read.
macro_rules! shared {
    ($($type:ty),*) => {$(
        scalar! { $type as $type: Clone::clone, std::convert::identity; }
        impl Texts for $type {}
    )*};
}

shared!(
    rankrun_model::Address,
    rankrun_model::RunId,
    rankrun_model::Kind,
    BTreeSet<rankrun_model::findings::Check>
);

impl Texts for i32 {}
impl Texts for (u32, u8) {}

impl Texts for String {
    fn each_text(&mut self, change: &mut dyn FnMut(&mut String)) {
        change(self);
    }
}

impl Frozen<(rankrun_model::LocalRank, u8)> for (u32, u8) {
    fn store((rank, streams): &(rankrun_model::LocalRank, u8)) -> Self {
        (rank.0, *streams)
    }

    fn load(self) -> (rankrun_model::LocalRank, u8) {
        (rankrun_model::LocalRank(self.0), self.1)
    }
}

macro_rules! collection {
    ($($name:ident: $map:expr;)*) => {$(
        impl<Spec, T: Frozen<Spec>> Frozen<$name<Spec>> for $name<T> {
            fn store(spec: &$name<Spec>) -> Self { $map(spec.iter().map(T::store)) }
            fn load(self) -> $name<Spec> { $map(self.into_iter().map(T::load)) }
        }

        impl<T: Texts> Texts for $name<T> {
            fn each_text(&mut self, change: &mut dyn FnMut(&mut String)) {
                self.iter_mut().for_each(|item| item.each_text(change));
            }
        }
    )*};
}

collection! {
    Vec: Iterator::collect;
    Option: Iterator::last;
}

scalar! { BTreeMap<String, String> as BTreeMap<String, String>: Clone::clone, std::convert::identity; }

impl Texts for BTreeMap<String, String> {
    fn each_text(&mut self, change: &mut dyn FnMut(&mut String)) {
        self.values_mut().for_each(change);
    }
}

scalar! { serde_json::Value as serde_json::Value: Clone::clone, std::convert::identity; }

impl Texts for serde_json::Value {
    fn each_text(&mut self, change: &mut dyn FnMut(&mut String)) {
        match self {
            Self::String(text) => change(text),
            Self::Array(items) => items.each_text(change),
            Self::Object(entries) => entries
                .values_mut()
                .for_each(|value| value.each_text(change)),
            Self::Null | Self::Bool(_) | Self::Number(_) => {}
        }
    }
}

/// Declares frozen structs. A field that a file lacks gets the value after `=`, or else its type's
/// default. With `for TYPE`, the struct converts field by field, so that a field that is added to
/// `TYPE` or renamed there does not compile until it is dealt with here.
macro_rules! structs {
    ($($name:ident $(for $spec:path)? { $($fields:tt)* })*) => {$(
        structs!(@declare $name { $($fields)* });
        structs!(@convert $name $(for $spec)? { $($fields)* });
    )*};
    (@declare $name:ident { $($(#[$attribute:meta])* $field:ident: $type:ty $(= $default:expr)?),* $(,)? }) => {
        #[derive(Clone, Debug, Serialize, Deserialize)]
        #[serde(default)]
        pub struct $name { $($(#[$attribute])* pub $field: $type),* }

        impl Default for $name {
            fn default() -> Self { Self { $($field: structs!(@default $($default)?)),* } }
        }

        impl Texts for $name {
            fn each_text(&mut self, change: &mut dyn FnMut(&mut String)) { $(self.$field.each_text(change);)* }
        }
    };
    (@default) => { Default::default() };
    (@default $value:expr) => { $value };
    (@convert $name:ident { $($fields:tt)* }) => {};
    (@convert $name:ident for $spec:path { $($(#[$attribute:meta])* $field:ident: $type:ty $(= $default:expr)?),* $(,)? }) => {
        impl Frozen<$spec> for $name {
            fn store(spec: &$spec) -> Self { Self { $($field: Frozen::store(&spec.$field)),* } }
            fn load(self) -> $spec { $spec { $($field: self.$field.load()),* } }
        }
    };
}

/// Declares frozen enums. The first variant is the default.
macro_rules! enums {
    ($($(#[$attribute:meta])* $name:ident for $spec:path {
        $($variant:ident $(($($item:ident: $item_type:ty),*))? $({$($field:ident: $field_type:ty),*})?),* $(,)?
    })*) => {$(
        #[derive(Clone, Debug, Serialize, Deserialize)]
        $(#[$attribute])*
        pub enum $name { $($variant $(($($item_type),*))? $({$($field: $field_type),*})?),* }

        impl Default for $name {
            fn default() -> Self {
                let [first, ..] = [$(Self::$variant $(($(<$item_type>::default()),*))? $({$($field: Default::default()),*})?),*];
                first
            }
        }

        impl Frozen<$spec> for $name {
            fn store(spec: &$spec) -> Self {
                type Spec = $spec;
                match spec {$(
                    Spec::$variant $(($($item),*))? $({$($field),*})? =>
                        Self::$variant $(($(Frozen::store($item)),*))? $({$($field: Frozen::store($field)),*})?,
                )*}
            }

            fn load(self) -> $spec {
                type Spec = $spec;
                match self {$(
                    Self::$variant $(($($item),*))? $({$($field),*})? =>
                        Spec::$variant $(($($item.load()),*))? $({$($field: $field.load()),*})?,
                )*}
            }
        }

        impl Texts for $name {
            fn each_text(&mut self, _change: &mut dyn FnMut(&mut String)) {
                match self {$(
                    Self::$variant $(($($item),*))? $({$($field),*})? => {
                        $($($item.each_text(_change);)*)? $($($field.each_text(_change);)*)?
                    }
                )*}
            }
        }
    )*};
}

pub(super) use {enums, scalar, structs};
