//! Derive macros for `flitfs-xdr`, which re-exports and documents them.

use proc_macro2::{Span, TokenStream};
use quote::{format_ident, quote};
use syn::{
    Data, DataEnum, DeriveInput, Error, Expr, Fields, Generics, Ident, Lifetime, TypeParamBound,
    parse_macro_input, parse_quote,
};

/// Encodes a struct's fields in order, or an enum's discriminant and then its variant's fields.
#[proc_macro_derive(Encode)]
pub fn derive_encode(input: proc_macro::TokenStream) -> proc_macro::TokenStream {
    encode(&parse_macro_input!(input))
        .unwrap_or_else(Error::into_compile_error)
        .into()
}

/// Decodes what `Encode` writes. The type's first lifetime, if any, is that of the stream.
#[proc_macro_derive(Decode)]
pub fn derive_decode(input: proc_macro::TokenStream) -> proc_macro::TokenStream {
    decode(&parse_macro_input!(input))
        .unwrap_or_else(Error::into_compile_error)
        .into()
}

fn encode(input: &DeriveInput) -> syn::Result<TokenStream> {
    let arms = match &input.data {
        Data::Struct(data) => vec![encode_arm(quote!(Self), None, &data.fields)],
        Data::Enum(data) => variants(data)?
            .into_iter()
            .map(|(name, value, fields)| encode_arm(quote!(Self::#name), Some(value), fields))
            .collect(),
        Data::Union(_) => return Err(Error::new_spanned(input, NOT_A_UNION)),
    };
    let name = &input.ident;
    let generics = bounded(&input.generics, &parse_quote!(::flitfs_xdr::Encode));
    let (parameters, arguments, conditions) = generics.split_for_impl();
    Ok(quote! {
        impl #parameters ::flitfs_xdr::Encode for #name #arguments #conditions {
            fn encode(&self, message: &mut ::flitfs_xdr::Message) {
                match self { #(#arms)* }
            }
        }
    })
}

fn encode_arm(path: TokenStream, discriminant: Option<&Expr>, fields: &Fields) -> TokenStream {
    let members = fields.members();
    let bindings: Vec<_> = (0..fields.len())
        .map(|i| format_ident!("field{i}"))
        .collect();
    let discriminant = discriminant.map(|value| quote!(message.put::<u32>(&#value);));
    quote! {
        #path { #(#members: #bindings),* } => {
            #discriminant
            #(message.put(#bindings);)*
        }
    }
}

fn decode(input: &DeriveInput) -> syn::Result<TokenStream> {
    let name = &input.ident;
    let body = match &input.data {
        Data::Struct(data) => construct(quote!(Self), &data.fields),
        Data::Enum(data) => {
            let arms = variants(data)?.into_iter().map(|(name, value, fields)| {
                let variant = construct(quote!(Self::#name), fields);
                quote!(#value => #variant,)
            });
            quote! {
                match decoder.decode::<u32>()? {
                    #(#arms)*
                    value => ::core::result::Result::Err(
                        ::flitfs_xdr::Error::Discriminant { name: stringify!(#name), value }
                    ),
                }
            }
        }
        Data::Union(_) => return Err(Error::new_spanned(input, NOT_A_UNION)),
    };

    let own = input
        .generics
        .lifetimes()
        .next()
        .map(|own| own.lifetime.clone());
    let stream = own
        .clone()
        .unwrap_or(Lifetime::new("'xdr", Span::call_site()));
    let mut generics = bounded(
        &input.generics,
        &parse_quote!(::flitfs_xdr::Decode<#stream>),
    );
    if own.is_none() {
        generics.params.insert(0, parse_quote!(#stream));
    }
    let (parameters, _, conditions) = generics.split_for_impl();
    let (_, arguments, _) = input.generics.split_for_impl();
    Ok(quote! {
        impl #parameters ::flitfs_xdr::Decode<#stream> for #name #arguments #conditions {
            fn decode(
                decoder: &mut ::flitfs_xdr::Decoder<#stream>,
            ) -> ::core::result::Result<Self, ::flitfs_xdr::Error> {
                #body
            }
        }
    })
}

fn construct(path: TokenStream, fields: &Fields) -> TokenStream {
    let members = fields.members();
    quote!(::core::result::Result::Ok(#path { #(#members: decoder.decode()?),* }))
}

fn variants(data: &DataEnum) -> syn::Result<Vec<(&Ident, &Expr, &Fields)>> {
    data.variants
        .iter()
        .map(|variant| match &variant.discriminant {
            Some((_, value)) => Ok((&variant.ident, value, &variant.fields)),
            None => Err(Error::new_spanned(
                variant,
                "give this variant its wire value",
            )),
        })
        .collect()
}

/// `generics`, with `bound` on every type parameter.
fn bounded(generics: &Generics, bound: &TypeParamBound) -> Generics {
    let mut generics = generics.clone();
    for parameter in generics.type_params_mut() {
        parameter.bounds.push(bound.clone());
    }
    generics
}

const NOT_A_UNION: &str = "write an XDR union as an enum";
