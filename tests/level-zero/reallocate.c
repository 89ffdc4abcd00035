// SPDX-License-Identifier: GPL-2.0
/*
 * A tagged ping-pong that frees its device buffer after each round, and gets
 * the same address again. Unlike fabtests' own programs, whose options it
 * takes, it sends other data in each message.
 */

#include <getopt.h>
#include <stdio.h>
#include <stdlib.h>

#include <hmem.h>
#include <shared.h>

/* A prime, so that a misplaced page shows. */
#define PERIOD 251

static unsigned char *host;

static unsigned char byte_of(int message, size_t offset)
{
	return message + offset % PERIOD;
}

static int send_message(void *device, int message)
{
	size_t size = opts.transfer_size;

	for (size_t i = 0; i < size; i++)
		host[i] = byte_of(message, i);
	return ft_hmem_copy_to(opts.iface, opts.device, device, host, size) ?:
	       ft_post_tx_buf(ep, remote_fi_addr, size, NO_CQ_DATA, &tx_ctx,
			      device, NULL, ft_tag) ?:
	       ft_get_tx_comp(tx_seq);
}

static int receive_message(void *device, int message)
{
	size_t size = opts.transfer_size;
	int ret;

	ret = ft_post_rx_buf(ep, size, &rx_ctx, device, NULL, ft_tag) ?:
	      ft_get_rx_comp(rx_seq) ?:
	      ft_hmem_copy_from(opts.iface, opts.device, host, device, size);
	if (ret)
		return ret;

	for (size_t i = 0; i < size; i++) {
		if (host[i] != byte_of(message, i)) {
			fprintf(stderr, "message %d: byte %zu is %d, not %d\n",
				message, i, host[i], byte_of(message, i));
			return -FI_EIO;
		}
	}
	return 0;
}

/* No receive of fabtests is shorter than a control message. */
static size_t buffer_size(void)
{
	return MAX(opts.transfer_size, FT_MAX_CTRL_MSG);
}

/* PSM3 connects at an end's first send, and receives no RDMA before that. */
static int exchange_empty_messages(void)
{
	return ft_post_rx_buf(ep, 0, &rx_ctx, host, NULL, ft_tag) ?:
	       ft_post_tx_buf(ep, remote_fi_addr, 0, NO_CQ_DATA, &tx_ctx, host,
			      NULL, ft_tag) ?:
	       ft_get_tx_comp(tx_seq) ?: ft_get_rx_comp(rx_seq);
}

static int run_round(int round)
{
	int ping = 2 * round + 1, pong = ping + 1, ret;
	static void *previous;
	void *device;

	ret = ft_hmem_alloc(opts.iface, opts.device, &device, buffer_size());
	if (ret)
		return ret;
	if (previous && device != previous) {
		fprintf(stderr, "the buffer has moved, which tests nothing\n");
		return -FI_EOTHER;
	}
	previous = device;

	if (opts.dst_addr)
		ret = send_message(device, ping) ?: receive_message(device, pong);
	else
		ret = receive_message(device, ping) ?: send_message(device, pong);
	return ret ?: ft_hmem_free(opts.iface, device);
}

int main(int argc, char **argv)
{
	int option, ret;

	opts = INIT_OPTS;
	opts.options |= FT_OPT_SKIP_MSG_ALLOC;
	hints = fi_allocinfo();
	if (!hints)
		return EXIT_FAILURE;
	while ((option = getopt(argc, argv, CS_OPTS INFO_OPTS)) != -1) {
		if (option == '?')
			return EXIT_FAILURE;
		ft_parseinfo(option, optarg, hints, &opts);
		ft_parsecsopts(option, optarg, &opts);
	}
	opts.dst_addr = argv[optind];
	hints->ep_attr->type = FI_EP_RDM;
	hints->caps = FI_TAGGED;
	hints->mode = FI_CONTEXT;
	hints->domain_attr->mr_mode = opts.mr_mode;
	ft_tag = 1;

	host = malloc(buffer_size());
	if (!host)
		return EXIT_FAILURE;
	ret = ft_init_fabric() ?: exchange_empty_messages();
	for (int round = 0; !ret && round < opts.iterations; round++)
		ret = run_round(round);
	/* Closing the endpoint would wait for a peer that is still sending. */
	if (ret)
		return ft_exit_code(ret);
	ft_free_res();
	return EXIT_SUCCESS;
}
