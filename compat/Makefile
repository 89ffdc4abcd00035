# SPDX-License-Identifier: GPL-2.0
# The driver is written for the newest kernel. This directory gives an older one what it lacks.

# rv_probe LIST,COMPILE,PRINT: runs PRINT for each $name in LIST for which COMPILE succeeds.
# A COMPILE that always fails would make every feature seem absent, so that stops the build.
rv_probe = mkdir -p $(@D); \
	name=nothing; $(2); \
	for name in $$($(1)); do \
		echo "Probing $$name" >&2; \
		if $(2); then $(3); fi; \
	done >$@.tmp 2>$@.log; \
	mv $@.tmp $@

quiet_cmd_rv_probe_c = PROBE   $@
      cmd_rv_probe_c = $(call rv_probe,sed -n 's/^.ifdef PROBE_//p' $<, \
	$(CC) $(c_flags) -DPROBE_$$name -fsyntax-only $<,echo "$(pound)define HAVE_$$name")

quiet_cmd_rv_probe_rust = PROBE   $@
      cmd_rv_probe_rust = $(call rv_probe,sed -n 's/^.\[cfg(\(.*\))\]$$/\1/p' $<, \
	$(RUSTC) $(rust_flags) --cap-lints allow --cfg $$name -Zunstable-options --sysroot=/dev/null \
		--extern kernel --crate-type rlib -L $(objtree)/rust --emit=metadata=$@.rmeta $<, \
		echo "--cfg=has_$$name")

$(obj)/compat/features.h: $(src)/compat/probes.c $(objtree)/include/generated/autoconf.h FORCE
	$(call if_changed,rv_probe_c)

$(obj)/compat/features.cfg: $(src)/compat/probes.rs $(objtree)/rust/libkernel.rmeta FORCE
	$(call if_changed,rv_probe_rust)

targets += compat/features.h compat/features.cfg
clean-files += compat/features.*.* compat/*.rmeta

# C: the helpers and their bindings see linux.h first. No header says what is exported.
rv-compat-cflags := -include $(obj)/compat/features.h -include $(src)/compat/linux.h \
	$(if $(shell grep -sw rdma_lookup_put_uobject $(objtree)/Module.symvers), \
		-DHAVE_EXPORTED_LOOKUP_PUT)

CFLAGS_abstractions/helpers.o += $(rv-compat-cflags)
$(obj)/bindings_generated.rs: private rv-bindgen-cflags += $(rv-compat-cflags)
$(obj)/abstractions/helpers.o $(obj)/bindings_generated.rs: $(obj)/compat/features.h

# Rust: the driver's `kernel` is the crate rv_kernel, which adds to the real one.
quiet_cmd_rv_derive = $(RUSTC_OR_CLIPPY_QUIET) P $@
      cmd_rv_derive = mkdir -p $(@D); $(RUSTC_OR_CLIPPY) $(KBUILD_HOSTRUSTFLAGS) \
	-Clinker-flavor=gcc -Clinker=$(HOSTCC) --crate-type proc-macro --extern proc_macro \
	--out-dir $(@D) $<

$(obj)/compat/librv_derive.so: $(src)/compat/rv_derive.rs $(objtree)/rust/libkernel.rmeta FORCE
	$(call if_changed,rv_derive)

targets += compat/librv_derive.so

rv-y += compat/rv_kernel.o
RUSTFLAGS_compat/rv_kernel.o := @$(obj)/compat/features.cfg \
	--extern rv_derive=$(obj)/compat/librv_derive.so \
	--emit=metadata=$(obj)/compat/librv_kernel.rmeta
$(obj)/compat/rv_kernel.o: $(obj)/compat/features.cfg $(obj)/compat/librv_derive.so

RUSTFLAGS_rv_main.o += --extern kernel=$(obj)/compat/librv_kernel.rmeta -L $(obj)/compat
$(obj)/rv_main.o: $(obj)/compat/rv_kernel.o

# Older kernels allow a rustc that rv does not.
RUSTFLAGS_rv_main.o += -Aclippy::incompatible_msrv
