// SPDX-License-Identifier: GPL-2.0
/*
 * Sends a greeting between two RoCE addresses of this host, with nothing but
 * the header. The addresses are two entries in the GID table of port 1.
 *
 *	cc -I include/uapi -o hello tools/rv/examples/hello.c
 *	./hello rxe0 1 2
 */
#include <arpa/inet.h>
#include <err.h>
#include <fcntl.h>
#include <poll.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <rdma/rv_user_ioctls.h>

#define RING_SLOTS	16
#define INDEX_BITS	9
#define BUFFER_LEN	4096
#define MTU_1024	3
#define ACCESS		(IBV_ACCESS_KERNEL | 1 /* local write */ | 2 /* remote write */)

#define CALL(end, command, argument) call(end, command, argument, #command)

struct end {
	int fd;
	int gid_index;
	uint8_t gid[16];
	uint32_t rv_index;
	uint64_t connection;
	struct rv_ring_header *ring;
	char *buffer;
	struct rv_mem_params_out mr;
};

static int call(struct end *end, unsigned long command, void *argument, const char *name)
{
	int ret = ioctl(end->fd, command, argument);

	if (ret < 0)
		err(1, "%s", name);
	return ret;
}

static void *map(size_t len, int flags, int fd)
{
	void *start = mmap(NULL, len, PROT_READ | PROT_WRITE, flags, fd, 0);

	if (start == MAP_FAILED)
		err(1, "mmap");
	return start;
}

static void read_gid(struct end *end, const char *device)
{
	char path[256], text[40];
	FILE *file;

	snprintf(path, sizeof(path), "/sys/class/infiniband/%s/ports/1/gids/%d", device,
		 end->gid_index);
	file = fopen(path, "r");
	if (!file || !fgets(text, sizeof(text), file) || inet_pton(AF_INET6, text, end->gid) != 1)
		errx(1, "cannot read a GID from %s", path);
	fclose(file);
}

static void attach(struct end *end, const char *device)
{
	struct rv_capability_params version = {
		.major_rev = RV_ABI_VER_MAJOR,
		.minor_rev = RV_ABI_VER_MINOR,
	};
	struct rv_attach_params params = { .in = {
		.rdma_mode = RV_RDMA_MODE_KERNEL,
		.port_num = 1,
		.index_bits = INDEX_BITS,
		.loc_gid_index = end->gid_index,
		.cq_entries = RING_SLOTS,
	} };

	read_gid(end, device);
	memcpy(params.in.loc_gid, end->gid, sizeof(end->gid));
	snprintf(params.in.dev_name, sizeof(params.in.dev_name), "%s", device);
	params.in.job_key_len = snprintf((char *)params.in.job_key, RV_MAX_JOB_KEY_LEN, "%d",
					 getpid());

	end->fd = open(RV_FILE_NAME, O_RDWR | O_CLOEXEC);
	if (end->fd < 0)
		err(1, RV_FILE_NAME);
	CALL(end, RV_IOCTL_CAPABILITY, &version);
	CALL(end, RV_IOCTL_ATTACH, &params);
	end->rv_index = params.out.rv_index;
	end->ring = map(RV_RING_ALLOC_LEN(RING_SLOTS), MAP_SHARED, end->fd);
}

static void register_buffer(struct end *end)
{
	struct rv_mem_params params = { .in = { .length = BUFFER_LEN, .access = ACCESS } };

	/* A key covers whole pages, so share them with nothing else. */
	end->buffer = map(BUFFER_LEN, MAP_PRIVATE | MAP_ANONYMOUS, -1);
	params.in.addr = (uintptr_t)end->buffer;
	CALL(end, RV_IOCTL_REG_MEM, &params);
	end->mr = params.out;
}

static void create_connection(struct end *end, const struct end *peer)
{
	struct rv_conn_create_params params = { .in.ah = {
		.grh = { .sgid_index = end->gid_index, .hop_limit = 255 },
		.dlid = 1,
		.is_global = 1,
		.port_num = 1,
	} };

	memcpy(params.in.ah.grh.dgid, peer->gid, sizeof(peer->gid));
	CALL(end, RV_IOCTL_CONN_CREATE, &params);
	end->connection = params.out.handle;
}

static void start_connection(struct end *end, const struct end *peer)
{
	struct rv_conn_connect_params_in params = {
		.handle = end->connection,
		.path = {
			.dlid = htons(1),
			.slid = htons(1),
			.reversible = 1,
			.mtu = MTU_1024,
			.pkey = htons(0xffff),
			.hop_limit = 255,
			.packet_life_time = 16,
		},
	};

	memcpy(params.path.sgid, end->gid, sizeof(end->gid));
	memcpy(params.path.dgid, peer->gid, sizeof(peer->gid));
	CALL(end, RV_IOCTL_CONN_CONNECT, &params);
}

static void wait_connected(struct end *end)
{
	struct rv_conn_connected_params_in params = { .handle = end->connection };

	while (!CALL(end, RV_IOCTL_CONN_CONNECTED, &params))
		usleep(1000);
}

static void post(struct end *from, const struct end *to, size_t len)
{
	struct rv_post_write_params params = { .in = {
		.handle = from->connection,
		.loc_addr = (uintptr_t)from->buffer,
		.loc_mr_handle = from->mr.mr_handle,
		.loc_mr_addr = (uintptr_t)from->buffer,
		.loc_mr_length = BUFFER_LEN,
		.loc_mr_access = ACCESS,
		.rkey = to->mr.rkey,
		.rem_addr = to->mr.iova,
		.length = len,
		.immed = to->rv_index << (32 - INDEX_BITS),
	} };

	CALL(from, RV_IOCTL_POST_RDMA_WR_IMMED, &params);
}

static struct rv_event wait_event(struct end *end)
{
	struct pollfd readable = { .fd = end->fd, .events = POLLIN };
	uint32_t head = end->ring->head;
	struct rv_event event;

	while (head == __atomic_load_n(&end->ring->tail, __ATOMIC_ACQUIRE)) {
		if (poll(&readable, 1, 60000) != 1 || readable.revents != POLLIN)
			errx(1, "no event came");
	}
	event = end->ring->entries[head];
	__atomic_store_n(&end->ring->head, (head + 1) % RING_SLOTS, __ATOMIC_RELEASE);
	if (event.wc.status)
		errx(1, "the write failed with status %u", event.wc.status);
	return event;
}

int main(int argc, char **argv)
{
	static const char greeting[] = "hello over RDMA";
	struct end sender = { 0 }, receiver = { 0 };
	struct rv_event arrival;

	if (argc != 4)
		errx(2, "usage: hello DEVICE GID_INDEX GID_INDEX");
	sender.gid_index = atoi(argv[2]);
	receiver.gid_index = atoi(argv[3]);
	attach(&sender, argv[1]);
	attach(&receiver, argv[1]);

	/* Both ends create the connection before either starts it. */
	create_connection(&sender, &receiver);
	create_connection(&receiver, &sender);
	start_connection(&sender, &receiver);
	start_connection(&receiver, &sender);
	wait_connected(&sender);

	register_buffer(&sender);
	register_buffer(&receiver);
	strcpy(sender.buffer, greeting);
	post(&sender, &receiver, strlen(greeting));
	wait_event(&sender);
	arrival = wait_event(&receiver);
	printf("%.*s\n", (int)arrival.wc.byte_len, receiver.buffer);
	return 0;
}
