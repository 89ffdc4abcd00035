# SPDX-License-Identifier: GPL-2.0

ifneq ($(KBUILD_EXTMOD),)
CONFIG_INFINIBAND_RV ?= m
CONFIG_INFINIBAND_RV_USER_MR ?= y
CONFIG_INFINIBAND_RV_GPU ?= y
ccflags-$(CONFIG_INFINIBAND_RV_USER_MR) += -DCONFIG_INFINIBAND_RV_USER_MR
rustflags-$(CONFIG_INFINIBAND_RV_USER_MR) += --cfg CONFIG_INFINIBAND_RV_USER_MR
rustflags-$(CONFIG_INFINIBAND_RV_GPU) += --cfg CONFIG_INFINIBAND_RV_GPU
rustflags-$(CONFIG_INFINIBAND_RV_KUNIT_TEST) += --cfg CONFIG_INFINIBAND_RV_KUNIT_TEST
endif

obj-$(CONFIG_INFINIBAND_RV) += rv.o
rv-y := rv_main.o abstractions/helpers.o abstractions/rv/trace.o

# A package gives its own, which may have a site's suffix.
RV_VERSION := 0.1.1
rv-y += abstractions/rv/version.o
CFLAGS_abstractions/rv/version.o := -DRV_VERSION='"$(RV_VERSION)"'

ccflags-y += -I$(src)/include/uapi
CFLAGS_abstractions/rv/trace.o := -I$(src)/abstractions/rv

include $(src)/compat/Makefile

# Only Rust calls the helpers, so they have no prototypes.
CFLAGS_REMOVE_abstractions/helpers.o := -Wmissing-prototypes -Wmissing-declarations

# The `kernel` crate has no RDMA bindings. They are generated here, with the
# kernel's own C flags less those that libclang does not know.
rv-bindgen-keep := -D% -U% -I% -include %.h -nostdinc -std=% -O% -m64 -mcmodel=% \
	-fms-% -funsigned-char -fshort-wchar -fsanitize=kernel-% --target=% \
	-frandomize-layout-seed-file=% -Wp,-MMD%
rv-bindgen-cflags = $(filter $(rv-bindgen-keep),$(subst -I ,-I,$(c_flags))) \
	-w -fno-builtin -D__BINDGEN__

# A lint run also asserts that each size and offset is the one that C has.
rv-bindgen-layout = $(if $(filter 1,$(KBUILD_CLIPPY)),,--no-layout-tests)

quiet_cmd_rv_bindgen = BINDGEN $@
      cmd_rv_bindgen = mkdir -p $(@D); \
	$(BINDGEN) $< $(shell grep -Ev '^\#|^$$' $(word 2,$^)) \
		--rust-target 1.85 --use-core --ctypes-prefix ffi --with-derive-default \
		$(rv-bindgen-layout) --no-doc-comments --no-debug '.*' --no-prepend-enum-name \
		-o $@ -- $(rv-bindgen-cflags); \
	sed -Ei 's/pub fn rv_helper_(\w+)/\#[link_name = "rv_helper_\1"] pub fn \1/g; \
		s/pub const RV_CONST_/pub const /g' $@

# The tracepoints are bound along with the wrappers' helpers, which know nothing of them.
$(obj)/bindings_generated.rs: private rv-bindgen-cflags += -include $(src)/abstractions/rv/trace.h
$(obj)/bindings_generated.rs: $(src)/abstractions/helpers.c \
		$(src)/abstractions/bindings.bindgen FORCE
	$(call if_changed_dep,rv_bindgen)

$(obj)/uapi_generated.rs: $(src)/abstractions/rv/uapi.h $(src)/abstractions/rv/uapi.bindgen FORCE
	$(call if_changed_dep,rv_bindgen)

targets += bindings_generated.rs uapi_generated.rs

$(obj)/rv_main.o: export RV_GENERATED := $(abspath $(obj))
$(obj)/rv_main.o: $(obj)/bindings_generated.rs $(obj)/uapi_generated.rs

# The kernel's build extracts documentation examples only from its own crate.
rv-documented := $(sort $(wildcard $(src)/abstractions/*.rs $(src)/abstractions/*/*.rs))

quiet_cmd_rv_examples = GEN     $@
      cmd_rv_examples = $(AWK) -f $(real-prereqs) >$@

$(obj)/examples_generated.rs: $(src)/rv_examples.awk $(rv-documented) FORCE
	$(call if_changed,rv_examples)

targets += examples_generated.rs

$(obj)/rv_main.o: $(if $(filter y,$(CONFIG_INFINIBAND_RV_KUNIT_TEST)),$(obj)/examples_generated.rs)
